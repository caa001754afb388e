"""The control messages of a hand-over. Any of them may arrive twice, late or never.

    decode scheduler -- Claim, repeated to renew the lease --> prefill scheduler
                     <-- Pending, Grant or Refusal --
    decode rank      -- Fetch -->                              prefill rank
                     <-- AskScales -- (only for an int8 cache whose scales prefill has not seen)
                     -- GiveScales -->
                     <-- Pending --   (each second, while rows are still to be computed)
                     <-- Frame --     (read over Mooncake)
                     -- Credit -->
                     <-- Sealed or Refusal --
    decode rank      -- Commit -->                             prefill scheduler
                     <-- Committed or Refusal --

`Claim` and `Refusal` keep their fields in every version: they are how two versions find that they differ.
"""

import hmac
from typing import NamedTuple

import msgspec

from kvbaton.protocol.descriptor import Compatibility, Descriptor
from kvbaton.protocol.prefixes import Update
from kvbaton.protocol.transfer import Codec, Receipt


class Prompt(msgspec.Struct, frozen=True):
    """Digests of all that a request's KV depends on, kept apart so that a refusal can name one."""

    tokens: str
    adapter: str
    media: str
    salt: str


class Piece(NamedTuple):
    """Rows [start, stop) of some heads of one plane: the logical address of KV."""

    plane: int
    head: int  # the first, counted over all ranks
    heads: int
    start: int
    stop: int


UNWANTED = -1  # a plane of another pipeline stage


class Format(msgspec.Struct, frozen=True):
    """How the receiver wants its rows."""

    codec: Codec
    dtypes: tuple[int, ...]  # per plane that both engines have: an index into `wire.DTYPES`, or `UNWANTED`
    prompt_tokens: int  # those that prefill computes
    scales: str = ""  # a digest of the static scales of its int8 planes
    stop: int = 0  # the first token that decode computes, from which windows reach back


class Inverse(NamedTuple):
    """The reciprocals of one plane's static scales, for the heads of one decode rank."""

    plane: int
    head: int  # the first, counted over all ranks
    dtype: int
    values: bytes  # [head, channel]


class _Message(msgspec.Struct, frozen=True, tag=True):
    transfer: str


class Claim(_Message, frozen=True):
    prefill_boot: str
    decode_boot: str
    compatibility: Compatibility
    prompt: Prompt


class Pending(_Message, frozen=True):
    """Prefill has not scheduled the request, or has not even seen it. From a rank: it is still computing."""

    seen: bool


class Grant(_Message, frozen=True):
    """How prefill's cache lies, and how much of it is on offer."""

    ranks: tuple[str, ...]  # their control addresses, stage by stage
    stages: tuple[int, ...] = ()  # as in `Shard`
    draft: str = ""  # a digest of its drafter, whose planes travel only if decode has the same
    tail: int = 1  # the prompt's last tokens, which decode computes itself


class Refusal(_Message, frozen=True):
    reason: str


class Release(_Message, frozen=True):
    """Nobody will collect this transfer. Sent to prefill's scheduler, or to one of its ranks."""

    reason: str


class Fetch(_Message, frozen=True):
    decode_boot: str
    rank: int  # here and below, counted over all stages
    pieces: tuple[Piece, ...]
    format: Format
    frame_bytes: int  # the most that the receiver's slots hold
    measure: bool


class AskScales(_Message, frozen=True):
    """The rank does not have the scales that a `Fetch` names."""


class GiveScales(_Message, frozen=True):
    """A part of them, since all may not fit one message."""

    digest: str
    inverses: tuple[Inverse, ...]


class Frame(_Message, frozen=True):
    """These pieces lie packed in a slot of the sender's unified buffer."""

    index: int
    segment: str
    address: int
    pieces: tuple[Piece, ...]


class Credit(_Message, frozen=True):
    """The read of this frame has ended."""

    rank: int
    index: int


class Sealed(_Message, frozen=True):
    """Every frame's credit came before its slot was used again, so each read saw what was announced."""

    error_energy: float
    signal_energy: float
    pack_seconds: float = 0.0


class Commit(_Message, frozen=True):
    rank: int
    ranks: int


class Committed(_Message, frozen=True):
    """The blocks were the request's own from its first step until now."""


class Inspect(_Message, frozen=True):
    """From a worker's own HTTP server to its scheduler or a rank. `transfer` may be empty."""


class Report(_Message, frozen=True):
    figures: dict[str, int]
    receipt: Receipt | None = None  # from a decode rank
    descriptor: Descriptor | None = None  # from a scheduler, as are the next
    ranks: tuple[str, ...] = ()
    feed: str = ""  # where to send `Follow`
    stall_seconds: float | None = None  # see `Receipt`


class Follow(_Message, frozen=True):
    """From a worker's own HTTP server to a scheduler's feed: what it last heard. News is the answer."""

    after: int | None = None
    free: int | None = None


class Changed(_Message, frozen=True):
    update: Update


class Enrol(_Message, frozen=True):
    """At start-up, from a data-parallel rank's scheduler to rank 0's, and back with the whole engine's."""

    rank: int
    descriptor: Descriptor


Message = (
    Claim
    | Pending
    | Grant
    | Refusal
    | Release
    | Fetch
    | AskScales
    | GiveScales
    | Frame
    | Credit
    | Sealed
    | Commit
    | Committed
    | Inspect
    | Report
    | Follow
    | Changed
    | Enrol
)

MAX_MESSAGE_BYTES = 1 << 20
_SIGNATURE_BYTES = 32
_decoder = msgspec.msgpack.Decoder(Message)


def encode(message: Message, secret: bytes) -> bytes:
    body = msgspec.msgpack.encode(message)
    return hmac.digest(secret, body, "sha256") + body


def decode(data: bytes, secret: bytes) -> Message:
    """Raises ValueError for a message that is malformed or signed with another secret."""
    signature, body = data[:_SIGNATURE_BYTES], data[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(secret, body, "sha256")):
        raise ValueError("it is not signed with this deployment's secret")
    message: Message = _decoder.decode(body)
    return message
