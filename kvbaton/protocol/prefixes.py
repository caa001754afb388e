"""How a worker and the router name a prompt's prefixes, without the router seeing a token."""

from collections.abc import Sequence

import msgspec


class Prompt(msgspec.Struct, frozen=True):
    """All that placement knows of a request's prompt."""

    tokens: int = 0  # from a worker's tokenizer, or else an estimate
    digests: Sequence[int] = ()  # of its first `stride` tokens, its first 2 x `stride`, and so on
    stride: int = 0


UNKNOWN = Prompt()
