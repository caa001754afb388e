"""Decode's rank end: which frame to read next, and when a request's blocks are whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvbaton.decode_worker.load import Load, unfilled
from kvbaton.decode_worker.timeline import Work
from kvbaton.kernels.wire import Run, Scales
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.groups import Tables
from kvbaton.kv_transfer.machine import Endings, Machine, Peer, Timing
from kvbaton.kv_transfer.plan import plan
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.scales import state
from kvbaton.protocol.messages import (
    UNWANTED,
    AskScales,
    Commit,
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
from kvbaton.protocol.transfer import STALLED, UNREADABLE, Receipt


@dataclass
class _Source:
    """One prefill rank's part of a load."""

    wanted: dict[int, Piece]  # by plane
    missing: int  # rows (one head of one token) that are not yet in the cache
    heard: float
    seen: set[int] = field(default_factory=set)
    sealed: Sealed | None = None


@dataclass(eq=False)
class _Transfer:
    load: Load
    format: Format
    sources: dict[Peer, _Source]
    started: float  # or when prefill last said that it was still computing
    active: float
    fetched: float
    unpacked: float  # when its latest frame had landed, and then been unpacked
    committing: bool = False
    wire_bytes: int = 0
    raw_bytes: int = 0
    reads: int = 0  # in flight
    wire_seconds: float = 0.0
    unpack_seconds: float = 0.0


@dataclass(frozen=True)
class Read:
    """An order to the shell: read the frame into `slot`, call `landed`, unpack if told to, then `free`."""

    transfer: _Transfer
    peer: Peer
    frame: Frame
    runs: list[Run]
    size: int
    slot: int


@dataclass(frozen=True)
class Ending:
    """An order to the shell: unpack `zeros`, after which nothing more is written, then tell vLLM."""

    request_id: str
    failure: str | None
    zeros: list[Run]
    tables: Tables
    work: Work


class Receiver(Machine):
    def __init__(
        self,
        shard: Shard,
        block_sizes: Sequence[int],
        slots: Slots,
        timing: Timing,
        scales: Scales | None = None,
    ) -> None:
        """`block_sizes` are those of the planes that the shard holds."""
        super().__init__(timing)
        self._scales = {with_draft: state(shard, scales, with_draft) for with_draft in (False, True)}
        self._shard = shard
        self._block_sizes = block_sizes
        self._slots = slots
        self._free = list(range(slots.count))
        self._transfers: dict[str, _Transfer] = {}
        self._held = Counter[str]()  # slots by prefill's boot id
        self._announced: list[tuple[_Transfer, Peer, Frame]] = []
        self._ended: list[Ending] = []
        self._receipts = Endings[Receipt]()

    def begin(self, load: Load, now: float) -> None:
        shard, params = self._shard, load.params
        shared = sum(load.with_draft or not plane.draft for plane in shard.planes)
        dtypes = tuple(shard.planes[i].dtype if i in shard.held else UNWANTED for i in range(shared))
        wanted = Format(
            params.codec, dtypes, load.prompt_tokens, self._scales[load.with_draft].digest, load.stop
        )
        stages = [min(end, shared) for end in load.grant.stages or (shared,)]
        sources: dict[Peer, _Source] = {}
        transfer = self._transfers[params.transfer_id] = _Transfer(load, wanted, sources, now, now, now, now)
        if wanted.scales and wanted.codec == "none":
            self._end(transfer, "decode's cache is int8, so codec none cannot fill it bit for bit: use c8")
            return
        for rank, pieces in plan(shard, len(load.grant.ranks), load.start, load.stop, stages).items():
            peer, size = load.grant.ranks[rank], self._slots.size
            sources[peer] = _Source({piece.plane: piece for piece in pieces}, _rows(pieces), now)
            fetch = Fetch(
                params.transfer_id, load.decode_boot, shard.place, pieces, wanted, size, params.measure
            )
            self.send(peer, fetch)
        self._commit_if_whole(transfer)  # a stage may need nothing

    def cancel(self, refusal: Refusal) -> None:
        if transfer := self._transfers.get(refusal.transfer):
            self._end(transfer, refusal.reason)

    def refuse(self, request_id: str, refusal: Refusal) -> None:
        """End a load that was refused before it began."""
        self._ended.append(Ending(request_id, refusal.reason, [], (), Work()))
        self._receipts.record(refusal.transfer, Receipt(refusal.reason))

    def next_read(self, now: float) -> Read | None:
        """Take a slot for an announced frame: the oldest of the transfers with the fewest reads in flight."""
        for announced in sorted(self._announced, key=lambda each: each[0].reads):
            transfer, peer, frame = announced
            prefill = transfer.load.params.boot_id
            # A read cannot be called off, so a frozen worker keeps its slots until Mooncake gives up.
            if not self.is_open(transfer) or not self._slots.may_take(self._held[prefill], len(self._free)):
                continue
            self._announced.remove(announced)
            runs, size = codec.runs(self._shard, frame.pieces, transfer.format)
            if size > self._slots.size:
                self._end(transfer, f"prefill announced a frame of {size} bytes, which fits no slot")
                continue
            if not transfer.reads:
                transfer.wire_seconds -= now
            transfer.reads += 1
            self._held[prefill] += 1
            return Read(transfer, peer, frame, runs, size, self._free.pop())
        return None

    def landed(self, read: Read, succeeded: bool, now: float) -> bool:
        """The read has reached a final status. True if its bytes are to be unpacked."""
        transfer = read.transfer
        transfer.reads -= 1
        transfer.unpacked = now
        if not transfer.reads:
            transfer.wire_seconds += now
        if not self.is_open(transfer):
            return False
        if not succeeded:
            self._end(transfer, f"Mooncake {UNREADABLE} from {read.frame.segment}")
            return False
        # The bytes are in our own slot now, so prefill can refill its slot while we unpack.
        self.send(read.peer, Credit(read.frame.transfer, self._shard.place, read.frame.index))
        # Transfers take turns at a prefill rank, so one that waits behind others has not stalled.
        for other in self._transfers.values():
            if (source := other.sources.get(read.peer)) and source.missing:
                other.active = now
        return True

    def free(self, read: Read, seconds: float = 0.0) -> None:
        """Return the slot of a read that has landed and, if it was to be, been unpacked in `seconds`."""
        self._free.append(read.slot)
        transfer, pieces = read.transfer, read.frame.pieces
        self._held -= Counter([transfer.load.params.boot_id])
        if self.is_open(transfer):
            raw = sum(_rows((piece,)) * self._shard.planes[piece.plane].row_bytes for piece in pieces)
            transfer.wire_bytes += read.size
            transfer.raw_bytes += raw
            transfer.unpack_seconds += seconds
            transfer.unpacked += seconds
            self.counts.update(transfer_bytes=read.size, transfer_raw_bytes=raw)
            transfer.sources[read.peer].missing -= _rows(pieces)
            self._commit_if_whole(transfer)

    def take_endings(self) -> list[Ending]:
        """Each load that has ended, exactly once."""
        ended, self._ended = self._ended, []
        return ended

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        transfer = self._transfers.get(message.transfer)
        if transfer is None:
            return
        source = transfer.sources.get(peer)
        verdict = transfer.committing and peer == transfer.load.params.endpoint
        if source:
            source.heard = now
        match message:
            case Frame() if source and message.index not in source.seen:
                source.seen.add(message.index)
                if all(_within(piece, source.wanted.get(piece.plane)) for piece in message.pieces):
                    self._announced.append((transfer, peer, message))
                else:
                    self._end(transfer, "prefill announced rows that were not asked for")
            case Pending() if source:
                # The ranks of a prefill that waits for a frozen one would otherwise vouch for it.
                heard = min((one.heard for one in transfer.sources.values() if one.missing), default=now)
                transfer.started, transfer.active = max(transfer.started, heard), max(transfer.active, heard)
            case AskScales() if source:
                scales = self._scales[transfer.load.with_draft]
                for part in scales.parts:
                    self.send(peer, GiveScales(message.transfer, scales.digest, part))
            case Sealed() if source:
                source.sealed = message
                self._commit_if_whole(transfer)
            case Committed() if verdict:
                self._end(transfer, None)
            case Refusal() if verdict or (source and not source.sealed):
                self._end(transfer, message.reason)

    def tick(self, now: float) -> None:
        for transfer in list(self._transfers.values()):
            if now - transfer.active > self.timing.stall:
                self._end(transfer, f"{STALLED} prefill for {self.timing.stall:g} s")
            elif now - transfer.started > self.timing.max_age:
                self._end(transfer, f"the hand-over took more than {self.timing.max_age:g} s")

    def report(self, transfer: str) -> Report:
        slots = self._slots.figures(len(self._free))
        figures = {**self.counts, **slots, "transfers_open": len(self._transfers)}
        return Report(transfer, figures, receipt=self._receipts.get(transfer))

    def is_open(self, transfer: _Transfer) -> bool:
        return self._transfers.get(transfer.load.params.transfer_id) is transfer

    def _commit_if_whole(self, transfer: _Transfer) -> None:
        if not transfer.committing and all(s.sealed and not s.missing for s in transfer.sources.values()):
            transfer.committing = True
            params = transfer.load.params
            self.send(params.endpoint, Commit(params.transfer_id, self._shard.place, self._shard.places))

    def _end(self, transfer: _Transfer, failure: str | None) -> None:
        load, name = transfer.load, transfer.load.params.transfer_id
        del self._transfers[name]
        self._announced = [each for each in self._announced if each[0] is not transfer]
        if failure:
            for peer in (*transfer.sources, load.params.endpoint):
                self.send(peer, Release(name, failure))
        seals = [source.sealed for source in transfer.sources.values() if source.sealed]
        receipt = Receipt(
            failure,
            transfer.wire_bytes,
            transfer.raw_bytes,
            0.0 if transfer.reads else transfer.wire_seconds,
            sum(seal.error_energy for seal in seals),
            sum(seal.signal_energy for seal in seals),
        )
        self._receipts.record(name, receipt)
        work = Work(
            receipt.wire_bytes,
            receipt.raw_bytes,
            frames=transfer.unpacked - transfer.fetched,
            pack=max((seal.pack_seconds for seal in seals), default=0.0),
            wire=receipt.wire_seconds,
            unpack=transfer.unpack_seconds,
        )
        zeros = unfilled(self._shard, self._block_sizes, load, failed=bool(failure))
        self._ended.append(Ending(load.request_id, failure, zeros, load.tables, work))


def _rows(pieces: tuple[Piece, ...]) -> int:
    return sum(piece.heads * (piece.stop - piece.start) for piece in pieces)


def _within(piece: Piece, wanted: Piece | None) -> bool:
    if wanted is None or (piece.head, piece.heads) != (wanted.head, wanted.heads):
        return False
    return wanted.start <= piece.start < piece.stop <= wanted.stop
