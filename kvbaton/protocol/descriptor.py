"""What a worker publishes about itself, and how two workers are compared."""

from typing import Literal

import msgspec

# Covers the control messages and the bytes of a frame. Raise it when either changes meaning.
PROTOCOL_VERSION = 1

Role = Literal["prefill", "decode"]
# How a router knows what a worker's prefix cache holds, if it has one.
Prefixes = Literal["reported", "guessed", "none"]

# vllm-ascend's name for its pull connector. vLLM calls its own MooncakeConnector.
ASCEND_PULL = "MooncakeConnectorV1"

# The room that decode keeps for a request's answer. Most requests state no limit, so to keep room for whole
# answers would leave most of the cache empty.
HEADROOM_TOKENS = 512


class Compatibility(msgspec.Struct, frozen=True):
    """All that two workers must share for one's cache to mean the same to the other.

    TP size, block size, physical layout and float dtype are absent: a hand-over converts those.
    """

    protocol: int | str  # the version of ours, or the name of the engine's own connector
    model: str  # the served name
    geometry: str  # the cache's planes, with their global head counts and widths
    settings: str  # a digest of what changes KV without changing the weights, such as rope scaling
    weights: str
    deterministic: bool = False  # one that is not would spoil the other's numbers

    @property
    def is_upstream(self) -> bool:
        return isinstance(self.protocol, str)


class Descriptor(msgspec.Struct, frozen=True):
    """One worker, as served at `DESCRIPTOR_PATH`."""

    role: Role
    boot_id: str  # new at every start, so a worker restarted on the same address is a stranger
    compatibility: Compatibility
    endpoints: tuple[str, ...]  # the scheduler's control address, per data-parallel rank
    runs_whole: bool  # whether it can both prefill and decode a request by itself
    node: str
    tensor_parallel: int
    transport: str  # the one that Mooncake really installed
    kernels: str
    dtype: str  # of its cache; int8 if any layer is
    block_size: int
    max_model_len: int
    vocab_size: int
    max_logprobs: int = 20
    cuts_prompt: bool = False  # it stops a hand-over's prompt short, so its own token there means nothing
    revision: str = ""
    draining: bool = False  # it finishes what it has, and is to be sent no more
    exporter: str = ""  # the control address of the rank that writes hidden states, if there is one
    seats: int = 256  # the requests that one data-parallel rank runs at once
    cache_tokens: int = 0  # what one such rank's cache holds; 0 if that is not known
    prefixes: Prefixes = "guessed"
    fell_back: bool = False  # a rank took TCP by itself, where RDMA was to be expected


def peer_of(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def difference(prefill: msgspec.Struct, decode: msgspec.Struct) -> str | None:
    """Name the first field in which two structs of one type differ, with both values."""
    for field in prefill.__struct_fields__:
        ours, theirs = getattr(prefill, field), getattr(decode, field)
        if ours != theirs:
            return f"{field} differs: prefill has {ours!r} and decode has {theirs!r}"
    return None
