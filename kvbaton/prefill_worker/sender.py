"""Prefill's rank end: which frame to pack next, and when a slot is free again."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field

from kvbaton.kernels.wire import DTYPES, INT8, Scales
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.frames import Cut, cut
from kvbaton.kv_transfer.groups import Tables
from kvbaton.kv_transfer.machine import Machine, Peer, Timing
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.scales import ScaleBook
from kvbaton.protocol.messages import (
    UNWANTED,
    AskScales,
    Committed,
    Credit,
    Fetch,
    Format,
    Frame,
    GiveScales,
    Message,
    Pending,
    Piece,
    Refusal,
    Release,
    Report,
    Sealed,
)

# A stream's frames start at this part of a slot, so the link does not idle behind the first pack. They double
# while each is read quickly, and halve when one is slow: a short prompt waits for the frames ahead of it.
_SMALLEST_FRAME = 16
_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 0.4


@dataclass(frozen=True)
class Mark:
    """The ready mark of one request: after its step, every plane holds its first `ready` tokens."""

    tables: Tables
    prompt_tokens: int
    ready: int


@dataclass(frozen=True, eq=False)
class _Progress:
    mark: Mark
    sendable: list[int]  # by plane
    time: float


@dataclass(eq=False)
class _Stream:
    """The frames of one transfer for one decode rank."""

    peer: Peer
    fetch: Fetch
    unsent: tuple[Piece, ...]
    active: float  # when it was asked for, or its decode worker last returned a credit
    budget: int  # for its next frame, in bytes
    frames: int = 0
    drained: _Progress | None = None  # all that was sendable by then has been packed
    scales: Scales | None = None
    unread: dict[int, tuple[int, float]] = field(default_factory=dict)  # (slot, when packed) by frame index
    error_energy: float = 0.0
    signal_energy: float = 0.0
    pack_seconds: float = 0.0


@dataclass(frozen=True)
class Pack:
    """An order to the shell: pack `cut` into `slot`, then call `announce` or `fail`."""

    fetch: Fetch
    index: int
    slot: int
    cut: Cut
    tables: Tables
    scales: Scales | None


class Sender(Machine):
    def __init__(self, shard: Shard, slots: Slots, timing: Timing) -> None:
        super().__init__(timing)
        self._shard = shard
        self._slots = slots
        self._free = list(range(slots.count))  # a stack, so that a light load stays in warm memory
        self._marks: dict[str, _Progress] = {}
        # Kept until `close`, so that a repeated Fetch cannot start again what has lost a slot.
        self._failures: dict[str, str] = {}
        self._streams: dict[tuple[str, int], _Stream] = {}  # in the order of their turns
        self._book = ScaleBook(shard)
        self._reassured = float("-inf")

    def advance(self, transfer: str, mark: Mark, now: float, planes: Set[int] | None = None) -> None:
        """The mark's step has run, or so far has written only `planes`."""
        earlier, every = self._marks.get(transfer), self._shard.planes
        sendable = list(earlier.sendable) if earlier else [0] * len(every)
        for index in self._shard.held if planes is None else planes:
            sendable[index] = codec.sendable(every[index], mark.ready, mark.prompt_tokens)
        self._marks[transfer] = _Progress(mark, sendable, now)

    def close(self, ending: Committed | Refusal) -> None:
        """The scheduler has ended the offer."""
        transfer = ending.transfer
        self.fail(transfer, ending.reason if isinstance(ending, Refusal) else "it is already committed")
        self._marks.pop(transfer, None)
        self._failures.pop(transfer, None)

    def fail(self, transfer: str, reason: str) -> None:
        """Take back the transfer's slots. Its streams are never sealed, so decode cannot commit them."""
        if transfer in self._marks:
            self._failures.setdefault(transfer, reason)
        for key in [key for key in self._streams if key[0] == transfer]:
            stream = self._streams.pop(key)
            self._free += (slot for slot, _ in stream.unread.values())
            if stream.unsent or stream.unread:
                self.send(stream.peer, Refusal(transfer, reason))

    def next_pack(self, now: float) -> Pack | None:
        """Take a slot for a stream that has rows ready: the one with the fewest in flight, else in turn."""
        held = Counter[str]()
        for stream in self._streams.values():
            held[stream.fetch.decode_boot] += len(stream.unread)
        for key, stream in sorted(self._streams.items(), key=lambda item: len(item[1].unread)):
            progress, holds = self._marks.get(key[0]), held[stream.fetch.decode_boot]
            if key not in self._streams or not self._has_scales(stream, now):
                continue
            if progress is None or stream.drained is progress:
                continue
            if holds and not self._slots.may_take(holds, len(self._free)):
                continue
            if not any(piece.start < progress.sendable[piece.plane] for piece in stream.unsent):
                stream.drained = progress
                continue
            if not self._free:
                self._revoke_unread(now)
                return None
            if pack := self._pack(stream, progress, now):
                self._streams[key] = self._streams.pop(key)
                return pack
        return None

    def announce(
        self, pack: Pack, segment: str, address: int, energies: tuple[float, float], seconds: float = 0.0
    ) -> None:
        """`seconds` are those that it took to pack."""
        transfer = pack.fetch.transfer
        if stream := self._streams.get((transfer, pack.fetch.rank)):
            stream.error_energy += energies[0]
            stream.signal_energy += energies[1]
            stream.pack_seconds += seconds
            self.counts["transfer_bytes"] += pack.cut.size
            self.send(stream.peer, Frame(transfer, pack.index, segment, address, pack.cut.pieces))

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        match message:
            case Fetch():
                self._fetch(peer, message, now)
            case Credit():
                self._credit(message, now)
            case GiveScales():
                try:
                    self._book.add(message.digest, message.inverses)
                except ValueError as error:
                    self.fail(message.transfer, f"prefill cannot use decode's scales: {error}")
            case Release():
                self.fail(message.transfer, message.reason)

    def tick(self, now: float) -> None:
        # A Fetch may overtake the step that brings its mark. With a mark, the scheduler's lease bounds it.
        for (transfer, _), stream in list(self._streams.items()):
            if transfer not in self._marks and now - stream.active > self.timing.stall:
                self.fail(transfer, "prefill does not know the transfer")
        if now - self._reassured >= self.timing.renew:
            self._reassured = now
            self._reassure(now)

    def report(self, transfer: str) -> Report:
        transfers = len(self._marks.keys() | {key[0] for key in self._streams})
        figures = {**self.counts, **self._slots.figures(len(self._free)), "transfers_open": transfers}
        return Report(transfer, figures)

    def _fetch(self, peer: Peer, fetch: Fetch, now: float) -> None:
        if reason := self._failures.get(fetch.transfer) or self._fault(fetch):
            self.send(peer, Refusal(fetch.transfer, reason))
        else:
            stream = _Stream(peer, fetch, fetch.pieces, now, self._largest(fetch) // _SMALLEST_FRAME)
            self._streams.setdefault((fetch.transfer, fetch.rank), stream)

    def _largest(self, fetch: Fetch) -> int:
        return min(self._slots.size, fetch.frame_bytes)

    def _reassure(self, now: float) -> None:
        """A long prefill is no stalled hand-over, unless the engine itself has stopped moving."""
        for (transfer, _), stream in self._streams.items():
            progress = self._marks.get(transfer)
            if progress is None or stream.unread or now - progress.time > self.timing.max_age:
                continue
            if any(progress.sendable[piece.plane] < piece.stop for piece in stream.unsent):
                self.send(stream.peer, Pending(transfer, seen=True))

    def _fault(self, fetch: Fetch) -> str | None:
        planes, wanted = self._shard.planes, fetch.format
        if len(wanted.dtypes) > len(planes) or not set(wanted.dtypes) <= {UNWANTED, *range(len(DTYPES))}:
            return "decode asked for dtypes that prefill cannot give"
        for plane, dtype in zip(planes, wanted.dtypes, strict=False):
            if (
                dtype != UNWANTED
                and (dtype == INT8) != (plane.dtype == INT8)
                and (plane.exact or not wanted.scales)
            ):
                return (
                    f"{plane.name} in {plane.layer} is {DTYPES[plane.dtype]} on prefill and {DTYPES[dtype]} "
                    "on decode, and must travel as it is: give both roles the same --kv-cache-dtype"
                )
        for piece in fetch.pieces:
            has_dtype = 0 <= piece.plane < len(wanted.dtypes) and wanted.dtypes[piece.plane] != UNWANTED
            held = self._shard.heads(piece.plane) if has_dtype else range(0)
            heads = held.start <= piece.head < piece.head + piece.heads <= held.stop
            if not (heads and self._has_rows(piece, wanted)):
                return f"prefill rank {self._shard.place} does not hold {piece}"
        return None

    def _has_rows(self, piece: Piece, wanted: Format) -> bool:
        plane = self._shard.planes[piece.plane]
        return (
            plane.span(0, wanted.stop).start
            <= piece.start
            < piece.stop
            <= (plane.rows or wanted.prompt_tokens)
        )

    def _has_scales(self, stream: _Stream, now: float) -> bool:
        """Whether it has all that it needs. If not, ask, and ask again in case a message is lost."""
        wanted = stream.fetch.format
        if not wanted.scales:
            return True
        stream.scales = stream.scales or self._book.find(wanted)
        if not stream.scales and self._book.take_turn_to_ask(wanted.scales, now, self.timing.renew):
            self.send(stream.peer, AskScales(stream.fetch.transfer))
        return stream.scales is not None

    def _pack(self, stream: _Stream, progress: _Progress, now: float) -> Pack | None:
        fetch, mark = stream.fetch, progress.mark
        if fetch.format.prompt_tokens != mark.prompt_tokens:
            self.fail(fetch.transfer, f"the prompt's length differs: prefill has {mark.prompt_tokens} tokens")
            return None
        largest = self._largest(fetch)
        for doublings in range(_SMALLEST_FRAME.bit_length() + 1):  # until one group fits
            budget = min(largest, stream.budget << doublings)
            frame = cut(self._shard, stream.unsent, fetch.format, progress.sendable, budget)
            if frame.pieces:
                break
        else:
            self.fail(fetch.transfer, f"one group of one plane does not fit a frame of {largest} bytes")
            return None
        if not stream.unread:
            stream.active = now
        pack = Pack(fetch, stream.frames, self._free.pop(), frame, mark.tables, stream.scales)
        stream.unsent, stream.unread[pack.index] = frame.rest, (pack.slot, now)
        stream.frames += 1
        return pack

    def _credit(self, credit: Credit, now: float) -> None:
        stream = self._streams.get((credit.transfer, credit.rank))
        if stream is None or credit.index not in stream.unread:
            return
        slot, packed = stream.unread.pop(credit.index)
        self._free.append(slot)
        largest = self._largest(stream.fetch)
        if now - packed < _QUICK_SECONDS:
            stream.budget = min(largest, stream.budget * 2)
        elif now - packed > _SLOW_SECONDS:
            stream.budget = max(largest // _SMALLEST_FRAME, stream.budget // 2)
        for other in self._streams.values():
            if other.fetch.decode_boot == stream.fetch.decode_boot:
                other.active = now
        if not stream.unsent and not stream.unread:
            sealed = Sealed(credit.transfer, stream.error_energy, stream.signal_energy, stream.pack_seconds)
            self.send(stream.peer, sealed)

    def _revoke_unread(self, now: float) -> None:
        """Free slots that nobody is reading, for a stream that waits. The next call can then take them."""
        for (transfer, _), stream in list(self._streams.items()):
            if stream.unread and now - stream.active > self.timing.unread:
                self.fail(transfer, f"a frame lay unread for {self.timing.unread:g} s while others waited")
