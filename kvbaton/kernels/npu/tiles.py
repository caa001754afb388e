"""Between rows, as [plane, group, token, head, channel], and their tiles, as [plane, group, head, byte]."""

import torch
import torch_npu

from kvbaton.kernels.wire import MIN_SCALE, STEP, Lines

# The order of the rows' axes in the wire, and the axis along which a line runs.
_ORDER = {Lines.CHANNEL: (0, 1, 3, 4, 2), Lines.TOKEN: (0, 1, 3, 2, 4)}
_ALONG = {Lines.CHANNEL: 2, Lines.TOKEN: 4}


def encode_raw(rows: torch.Tensor, lines: Lines) -> torch.Tensor:
    ordered = rows.permute(_ORDER[lines])
    return ordered.contiguous().view(-1).view(torch.uint8).view(*ordered.shape[:3], -1)


def encode_c8(rows: torch.Tensor, sent: slice, lines: Lines) -> torch.Tensor:
    """Scales cover all of `rows`, of whose tokens `sent` are encoded."""
    values = rows.to(torch.float32, copy=True)
    low, high = values.amin(_ALONG[lines], keepdim=True), values.amax(_ALONG[lines], keepdim=True)
    if lines == Lines.CHANNEL:
        offset = low * 0.5 + high * 0.5 + 0.0
        scale = (torch.maximum(high - offset, offset - low) * STEP).clamp_(min=MIN_SCALE)
        header, values = [scale, offset], values[:, :, sent].sub_(offset)
    else:
        scale = (torch.maximum(high, -low) * STEP).clamp_(min=MIN_SCALE)
        header = [scale]
    steps = _to_int8(values.mul_(torch.ones_like(scale) / scale))
    return torch.cat([encode_raw(part, lines) for part in (*header, steps)], dim=3)


def quantize(rows: torch.Tensor, inverses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Int8 under `inverses`, which is [plane, head, channel], and how many values were clamped."""
    # npu_quantize would multiply in float32, where vllm-ascend's cache has the product rounded first.
    steps = rows.to(inverses.dtype) * inverses[:, None, None]
    # The next bfloat16 below -128 is -129, so comparing with -128.5 in that dtype is right as well.
    return _to_int8(steps), ((steps >= 127.5) | (steps < -128.5)).sum()


def decode_raw(
    tiles: torch.Tensor, dtype: torch.dtype, tokens: int, width: int, lines: Lines
) -> torch.Tensor:
    shape = (width, tokens) if lines == Lines.CHANNEL else (tokens, width)
    values = tiles.contiguous().view(-1).view(dtype).view(*tiles.shape[:3], *shape)
    return values.permute(*map(_ORDER[lines].index, range(5)))


def decode_c8(tiles: torch.Tensor, dtype: torch.dtype, tokens: int, width: int, lines: Lines) -> torch.Tensor:
    """In float32, within the range of `dtype`."""
    shape = (1, width) if lines == Lines.CHANNEL else (tokens, 1)
    header, body = tiles[..., : -tokens * width], tiles[..., -tokens * width :]
    scale, *offsets = (
        decode_raw(part, torch.float32, *shape, lines) for part in torch.split(header, 4 * max(shape), 3)
    )
    # Transposed while it is still a byte for each value.
    values = decode_raw(body, torch.int8, tokens, width, lines).contiguous().float().mul_(scale)
    for offset in offsets:
        values.add_(offset)
    return values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)


def _to_int8(steps: torch.Tensor) -> torch.Tensor:
    """Round, clamp and cast in one pass."""
    flat = steps.reshape(-1, steps.shape[-1]).contiguous()
    quantized: torch.Tensor = torch_npu.npu_quantize(
        flat, flat.new_ones(flat.shape[1]), None, torch.qint8, -1, False
    )
    return quantized.view(steps.shape)
