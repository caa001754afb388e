"""What a platform tells the connectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvbaton.engine.versions import FULL, MLA, kind_of
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import FLOATS, Kernels, Pages
from kvbaton.protocol.descriptor import Role


@dataclass(frozen=True)
class Layer:
    """One layer, as a rank's engine registered it."""

    name: str
    module: Any  # vLLM's attention layer
    spec: Any
    cache: Any  # a tensor or a tuple of them


@dataclass(frozen=True)
class Found:
    """One plane of a layer."""

    name: str
    heads: int  # over all ranks
    pages: Pages
    exact: bool = False  # see `Plane`
    inverse: torch.Tensor | None = None  # for int8 under static scales; see `Scales`


class Platform(ABC):
    """Made in the scheduler's process and in each rank's. Only a rank has layers and a device."""

    def __init__(self, config: Any, role: Role) -> None:
        self.config = config
        self.role = role

    @property
    def runs_whole(self) -> bool:
        """Whether this engine can both prefill and decode."""
        return True

    @property
    def clipped(self) -> int:
        """Values that this rank's forward passes have clipped to an int8 cache's range, where it counts."""
        return 0

    def check(self, specs: Mapping[str, Any]) -> None:
        """Refuse, by layer name, what the caches' specs and the config already show that we cannot carry."""
        for name, spec in specs.items():
            if kind := self.unsupported_kind(spec):
                raise cannot_carry(name, kind)

    def unsupported_kind(self, spec: Any) -> str | None:
        """By default, all but dense or grouped-query attention over a float cache."""
        if kind := other_kind(spec):
            return kind
        if spec.dtype not in FLOATS or spec.kv_quant_mode:
            return f"a quantized cache ({self.config.cache_config.cache_dtype})"
        return partial_attention(spec)

    @abstractmethod
    def planes(self, layer: Layer) -> list[Found]:
        """In the same order, and with the same names and lines, on every platform: K, V or latent, rope."""

    @abstractmethod
    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        """Store one [token, head, channel] for each plane, by the operation that the forward pass uses.

        Rows are in the model's dtype, but for an exact plane's, which are in its own. A slot is
        block * block size + row. False, with nothing written, where that operation cannot run alone.
        """

    @abstractmethod
    def kernels(self, pages: Sequence[Pages]) -> Kernels: ...


def other_kind(spec: Any) -> str | None:
    """The kind of cache, if it is not that of dense or grouped-query attention."""
    return None if (kind := kind_of(spec)) == FULL else kind


def partial_attention(spec: Any) -> str | None:
    """The kind of attention, if a token does not attend to all before it and to no other."""
    return None if (kind := kind_of(spec)) in (FULL, MLA) else kind


def cannot_carry(layer: str, kind: str) -> KvbatonError:
    return KvbatonError(
        f"{layer} has a cache kind that kvbaton cannot carry yet: {kind}; "
        "use another model, or set kvTransfer.connector to upstream"
    )
