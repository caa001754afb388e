"""What a platform tells the connectors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import FLOATS, Kernels, Pages
from kvbaton.protocol.descriptor import Role

# By vLLM's name for the cache's dtype.
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Layer:
    """One layer, as a rank's engine registered it."""

    name: str
    module: Any  # vLLM's attention layer
    spec: Any
    cache: Any  # a tensor or a tuple of them
    heads: int  # its KV heads over all ranks, unless it is MLA or recurrent
    draft: bool = False
    group: int = 0  # its cache group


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
        """Refuse, by layer name, what the specs of attention's caches show that we cannot carry."""
        for name, spec in specs.items():
            if kind := self.unsupported_kind(spec):
                raise cannot_carry(name, kind)

    def unsupported_kind(self, spec: Any) -> str | None:
        """By default, all but floats and fp8 under one scale."""
        name = self.config.cache_config.cache_dtype
        return None if spec.dtype in FLOATS or name in FP8 else f"a quantized cache ({name})"

    @abstractmethod
    def planes(self, layer: Layer) -> list[Found]:
        """Of an attention layer, named and ordered alike on every platform: K, V or latent, rope."""

    @abstractmethod
    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        """Store one [token, head, channel] for each plane, by the operation that the forward pass uses.

        Rows are in the model's dtype, but for an exact plane's, which are in its own. A slot is
        block * block size + row. An operation that picks its own scales cannot store just any rows, so
        this may change them in place first. False, with nothing written, where it cannot run alone.
        """

    @abstractmethod
    def kernels(self, pages: Sequence[Pages]) -> Kernels: ...


def cannot_carry(layer: str, kind: str) -> KvbatonError:
    return KvbatonError(
        f"{layer} has a cache kind that kvbaton cannot carry yet: {kind}; "
        "use another model, or set kvTransfer.connector to upstream"
    )
