"""vllm-ascend, on Ascend's NPUs.

It registers each layer as a tuple of tensors shaped [block, token, head, channel], or for HND [block, head,
token, channel]. Blocks may lie apart. A tensor keeps that shape when its blocks are tiled as NZ, so only the
layer's settings tell. tests/ascend holds all of this against vllm-ascend's own code.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch

from kvbaton.calibration.scales import check as check_scale
from kvbaton.engine import patches
from kvbaton.engine.platforms import ascend_rules
from kvbaton.engine.platforms.base import Found, Layer, Platform, cannot_carry
from kvbaton.engine.versions import MLA, kind_of
from kvbaton.errors import KvbatonError
from kvbaton.kernels.wire import Kernels, Lines, Pages
from kvbaton.kv_transfer.layout import TOKEN_MAJOR, nz
from kvbaton.protocol.descriptor import Role

Order = Literal["ND", "HND", "NZ"]


class Ascend(Platform):
    def __init__(self, config: Any, role: Role) -> None:
        super().__init__(config, role)
        self._owners: dict[tuple[int, int], str] = {}  # layer by cache group and address
        if role == "prefill":
            # Before the caches are allocated, since their strides depend on a layer's class.
            patches.keep_c8_off_prefill(config.compilation_config.static_forward_context)

    @property
    def runs_whole(self) -> bool:
        return self.role == "prefill" or ascend_rules.decode_can_prefill(self.config)

    def check(self, specs: Mapping[str, Any]) -> None:
        ascend_rules.check(self.config, self.role, specs)

    def planes(self, layer: Layer) -> list[Found]:
        parts = layer.cache
        if not isinstance(parts, tuple | list) or any(part.ndim != 4 for part in parts):
            raise cannot_carry(layer.name, "a cache that is no tuple of four-dimensional tensors")
        # Layers of different groups do overlay one another, but never hold the same block.
        if (owner := self._owners.setdefault((layer.group, parts[0].data_ptr()), layer.name)) != layer.name:
            raise cannot_carry(layer.name, f"memory that it takes turns to use with {owner}")
        if kind_of(layer.spec) != MLA:
            return self._grouped(layer)
        if ascend_rules.is_indexer(layer.spec):
            return _exact(layer, ("indexer", "indexer scale")[: 1 + bool(layer.spec.scale_dim)])
        if ascend_rules.is_packed(layer.spec):
            return _exact(layer, ("packed latent",))
        return self._latent(layer)

    def _grouped(self, layer: Layer) -> list[Found]:
        heads, parts = layer.heads, _parts(layer, 2)
        order: Order = "ND" if parts[0].shape[2] == layer.spec.num_kv_heads else "HND"
        inverses: Sequence[torch.Tensor | None] = (None, None)
        if parts[0].dtype == torch.int8:
            order, inverses = "NZ", self._grouped_inverses(layer, heads)
        return [
            Found(name, heads, _pages(layer, part, order, lines), inverse=inverse)
            for name, lines, part, inverse in zip("KV", Lines, parts, inverses, strict=True)
        ]

    def _grouped_inverses(self, layer: Layer, heads: int) -> list[torch.Tensor]:
        module, dtype = layer.module, self.config.model_config.dtype
        if not hasattr(module, "k_cache_scale"):
            raise _no_scales(layer)
        for plane in "kv":
            scale, offset = (getattr(module, f"{plane}_cache_{part}") for part in ("scale", "offset"))
            loaded = scale if scale.tolist() != [1] else None  # it starts as a single 1
            name = f"the {plane.upper()} scale of {layer.name}"
            check_scale(name, loaded, offset, (heads, layer.spec.head_size), dtype)
        if (
            self.config.compilation_config.cudagraph_mode.has_full_cudagraphs()
            and not module.impl.enable_c8_quant
        ):
            raise KvbatonError(
                f"{layer.name} is int8, but vllm-ascend's graphs would read it as floats: "
                "give decode --kv-cache-dtype int8"
            )
        # The first forward pass would do this: take the rank's heads, and invert them on the device.
        module.impl._prepare_c8_scales(module, layer.cache[0].device)
        return [getattr(module, f"_c8_{plane}_inv_scale")[0].cpu() for plane in "kv"]

    def _latent(self, layer: Layer) -> list[Found]:
        (latent, rope), impl = _parts(layer, 2), layer.module.impl
        tiled = latent.dtype == torch.int8 or getattr(impl, "enable_kv_nz", False)
        if tiled and not (rope.shape[3] and getattr(impl, "use_mla_rope", True)):
            raise KvbatonError(
                f"{layer.name} is MLA without rope, which vllm-ascend may write as ND where it reads NZ: "
                "keep this model's cache in floats, without enable_kv_nz"
            )
        inverse = None
        if latent.dtype == torch.int8:
            inverse = self._latent_inverse(layer).expand(1, latent.shape[3]).contiguous()
        elif (
            self.role == "decode" and self.config.cache_config.cache_dtype == "auto" and _has_fa_quant(layer)
        ):
            raise KvbatonError(
                f"{layer.name} has fa_quant scales, but its cache has stayed in floats: give decode "
                "--kv-cache-dtype int8, or name the float dtype there if that is what you want"
            )
        order: Order = "NZ" if tiled else "ND"
        planes = [Found("latent", 1, _pages(layer, latent, order, Lines.CHANNEL), inverse=inverse)]
        if rope.shape[3]:
            planes.append(Found("rope", 1, _pages(layer, rope, order, Lines.TOKEN), exact=True))
        return planes

    def _latent_inverse(self, layer: Layer) -> torch.Tensor:
        module, dtype = layer.module, self.config.model_config.dtype
        if not getattr(module.impl, "fa_quant_layer", False):
            raise _no_scales(layer)
        check_scale(f"the latent scale of {layer.name}", module.fa_k.scale, module.fa_k.offset, (1, 1), dtype)
        # vllm-ascend's connector gives `npu_quantize` this reciprocal, which is rounded to the model's dtype.
        # That one operator multiplies and converts, so its product is not rounded in between.
        inverse: torch.Tensor = module.fak_descale_reciprocal.cpu().float()
        return inverse

    def write(self, layer: Layer, rows: Sequence[torch.Tensor], slots: torch.Tensor) -> bool:
        if kind_of(layer.spec) == MLA:
            return False  # its one operator also normalizes and rotates what it writes
        module, impl, slots = layer.module, layer.module.impl, slots.int()
        if layer.cache[0].dtype != torch.int8:
            impl.do_kv_cache_update(module, *rows, layer.cache, slots)
            return True
        step = SimpleNamespace(slot_mapping=slots, num_actual_tokens=len(slots))
        impl._reshape_and_cache(
            None, *impl._quantize_kv_to_int8(*rows, module, len(slots)), layer.cache, step, None
        )
        return True

    def kernels(self, pages: Sequence[Pages]) -> Kernels:
        from kvbaton.kernels.npu import NpuKernels

        return NpuKernels(pages)


def _has_fa_quant(layer: Layer) -> bool:
    """Sparse MLA has such keys too, and no use for them."""
    return hasattr(layer.module, "fa_k") and hasattr(layer.module.impl, "fa_quant_layer")


def _no_scales(layer: Layer) -> KvbatonError:
    return KvbatonError(
        f"{layer.name} is int8, but the checkpoint lists no scales for it: remove "
        "--kv-cache-dtype, or keep the layer in floats with --kv-cache-dtype-skip-layers"
    )


def _parts(layer: Layer, count: int) -> Sequence[torch.Tensor]:
    if len(layer.cache) != count:
        raise cannot_carry(layer.name, f"{len(layer.cache)} tensors in place of {count}")
    return tuple(layer.cache)


def _exact(layer: Layer, names: Sequence[str]) -> list[Found]:
    parts = zip(names, _parts(layer, len(names)), strict=True)
    return [Found(name, 1, _pages(layer, part, "ND", Lines.TOKEN), exact=True) for name, part in parts]


def _pages(layer: Layer, part: torch.Tensor, order: Order, lines: Lines) -> Pages:
    """A scheduler's block may be several of the tensor's, one after another."""
    heads, width = layer.spec.num_kv_heads, part.shape[3]
    tokens = part.shape[1] * part.shape[2] // heads
    if layer.spec.block_size % tokens or not part[0].is_contiguous():
        raise cannot_carry(layer.name, f"blocks of {tuple(part.shape[1:])} with strides {part.stride()[1:]}")
    if order == "ND":
        view = part.transpose(1, 2)[:, :, None, :, None]
    elif order == "HND":
        view = TOKEN_MAJOR.view(part.flatten(2), tokens)
    else:
        tile = ascend_rules.NZ_BYTES // part.itemsize
        if width % tile:
            raise KvbatonError(
                f"{layer.name} has heads of {width} channels, which NZ cannot cut into tiles of {tile}: "
                "keep this model's cache in floats, without enable_kv_nz"
            )
        view = nz(tile).view(part.view(len(part), heads, tokens * width), tokens)
    cuts = layer.spec.block_size // tokens
    return Pages(torch.unflatten(view.squeeze(2), 0, (-1, cuts)).transpose(1, 2), lines)
