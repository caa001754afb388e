"""Whether a request is split, and in which codec: pure functions of what each way is expected to take."""

from typing import Literal

import msgspec

from kvbaton.protocol.descriptor import Descriptor
from kvbaton.protocol.transfer import Codec

# A link far outruns what feeds it if it would idle for three quarters of the time.
FAR = 4
# With this much of the bytes left, C8 has saved nothing worth an error.
UNSHRUNK = 0.95

# The way that loses is still taken now and then, or a link that has mended would never be noticed. It must
# have lost so many times in a row, and for so long that one request's loss is a small share of that time.
LOSSES, LOSS_SHARE = 20, 0.01
SOONEST_SECONDS = 30.0
LATEST_SECONDS = 900.0  # only for a split, whose loss falls on its own request and not on others' streams

Why = Literal["measuring", "streams", "sooner", "slow_link", "prefill_busy", "cached", "no_stall"]
Forced = Literal["always", "unmeasured", "cannot_prefill", "export", "retry"]  # splits that nothing weighed
WhyCodec = Literal["int8_cache", "deterministic", "new_link", "fast_link", "no_saving", "fewer_bytes"]


class Transfer(msgspec.Struct, frozen=True):
    """One request's KV on one pair's link. Times are seconds, and 0 where nothing has been measured."""

    queue: float = 0.0  # until the link has carried what was placed on it before
    raw: float = 0.0  # on the wire under `none`
    packed: float = 0.0  # and under `c8`
    shrink: float = 0.0  # the share of the bytes that `c8` leaves
    feed: float = 0.0  # for prefill to compute it or for the codec to pack it, whichever is slower


class Split(msgspec.Struct, frozen=True):
    """The seconds to a request's first token by a hand-over."""

    queue: float  # at prefill
    prefill: float
    wire: float  # with the link's queue. It passes while prefill computes.
    decode_queue: float  # the prompts that decode is running whole, which also pass meanwhile
    handover: float  # from prefill's token to decode's, with next to nothing to carry
    stall: float = 0.0  # what it adds to every answer on decode

    @property
    def seconds(self) -> float:
        return max(self.queue + self.prefill, self.wire, self.decode_queue) + self.handover


class Whole(msgspec.Struct, frozen=True):
    """The same on a decode rank alone."""

    queue: float
    step: float  # for a prompt of next to no tokens
    stall: float  # what this prompt adds to that, and so to every answer on the rank
    streams: float  # how many of those there will be
    cached: bool = False  # the rank lacks under half of what prefill lacks

    @property
    def seconds(self) -> float:
        return self.queue + self.step + self.stall


class Choice(msgspec.Struct, frozen=True):
    splits: bool
    why: Why


class Streak(msgspec.Struct):
    """A run of like requests that went the same way."""

    splits: bool
    since: float
    count: int = 0


def gain(split: Split, whole: Whole) -> float:
    """The seconds that a hand-over saves all requests together."""
    return whole.seconds - split.seconds + whole.streams * (whole.stall - split.stall)


def choose_route(split: Split, whole: Whole) -> Choice:
    """The way that delays all requests together least."""
    if gain(split, whole) >= 0:
        return Choice(True, "sooner" if split.seconds <= whole.seconds else "streams")
    computed = split.queue + split.prefill
    if split.wire > computed and split.wire > split.handover:
        return Choice(False, "slow_link")
    if whole.cached:
        return Choice(False, "cached")
    return Choice(False, "prefill_busy" if split.queue > split.handover else "no_stall")


def is_worth_measuring(streak: Streak, split: Split, whole: Whole, now: float) -> bool:
    """Whether this request should go the way that has been losing."""
    wait = max(SOONEST_SECONDS, abs(gain(split, whole)) / LOSS_SHARE)
    if not streak.splits:
        wait = min(wait, LATEST_SECONDS)
    return streak.count >= LOSSES and now - streak.since >= wait


def choose_codec(transfer: Transfer, decode: Descriptor) -> tuple[Codec, WhyCodec]:
    """Lossless wherever C8 would gain nothing."""
    if decode.dtype == "int8":
        return "c8", "int8_cache"
    if decode.compatibility.deterministic:
        return "c8", "deterministic"
    if not transfer.raw:
        return "c8", "new_link"
    if FAR * (transfer.queue + transfer.raw) <= transfer.feed:
        return "none", "fast_link"
    if transfer.shrink >= UNSHRUNK:
        return "none", "no_saving"
    return "c8", "fewer_bytes"
