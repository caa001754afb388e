"""How a worker and the router name a prompt's prefixes, without the router seeing a token.

A digest covers the one before it and `STRIDE` more tokens, whatever an engine's block size. The chain starts
from the deployment's secret, so nobody without it can test a guess at a prompt, or make two collide.
"""

import hmac
from array import array
from collections.abc import Sequence
from hashlib import blake2b

import msgspec

STRIDE = 128  # tokens
TOKEN_BYTES = 4  # of a token id, and about those of a token's text
STRIDE_BYTES = STRIDE * TOKEN_BYTES
_DIGEST_BYTES = 8

# A rank reports at least this often, so a router can tell an idle one from a lost one.
HEARTBEAT_SECONDS = 5.0


class Prompt(msgspec.Struct, frozen=True):
    """All that placement knows of a request's prompt."""

    tokens: int = 0  # from a worker's tokenizer, or else an estimate
    digests: Sequence[int] = ()  # of its first `stride` tokens, its first 2 x `stride`, and so on
    stride: int = 0
    is_text: bool = False  # the digests are of its text, so no worker reports them


UNKNOWN = Prompt()


class Update(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one data-parallel rank's cache has changed."""

    rank: int
    sequence: int  # the count of its changes so far
    free: int  # tokens of room, once its requests have theirs. Below 0 if some must wait.
    after: int | None = None  # the `sequence` that it goes on from. None if `stored` is all that it holds.
    stored: Sequence[int] = ()
    removed: Sequence[int] = ()


def root(secret: bytes, adapter: str, salt: str) -> bytes:
    """What comes before a prompt's first digest."""
    return hmac.digest(secret, b"prefix" + ascii((adapter, salt)).encode(), "sha256")


def packed(tokens: Sequence[int]) -> bytes:
    """Raises OverflowError for a number that is no token id."""
    return array("I", tokens).tobytes()


def chain(last: bytes, data: bytes) -> list[bytes]:
    """The digests that follow `last`: one for each whole stride of `data`."""
    digests = []
    for stop in range(STRIDE_BYTES, len(data) + 1, STRIDE_BYTES):
        last = blake2b(last + data[stop - STRIDE_BYTES : stop], digest_size=_DIGEST_BYTES).digest()
        digests.append(last)
    return digests


def numbers(digests: list[bytes]) -> list[int]:
    return array("Q", b"".join(digests)).tolist()


def of_tokens(start: bytes, tokens: Sequence[int]) -> Prompt:
    """An engine always computes the last token, so no digest covers that."""
    return Prompt(len(tokens), numbers(chain(start, packed(tokens)[:-TOKEN_BYTES])), STRIDE)
