"""The two kernels. A program moves some whole lines of one tile, and reads and writes each value once.

Values are held as [token, channel]. Lines and encodings are told apart as the kernel runs, so that one
launch serves a frame and one compilation serves a cache.
"""

# ruff: noqa: RET505  (see `floats`)

import triton
import triton.language as tl

from kvbaton.kernels import wire
from kvbaton.kernels.triton.floats import INT8, narrow, overflows, pointer, widen
from kvbaton.kernels.triton.table import VECTOR, Record

_GROUP, _STEP, _MIN_SCALE, _VECTOR = map(tl.constexpr, (wire.GROUP, wire.STEP, wire.MIN_SCALE, VECTOR))
_CHANNEL = tl.constexpr(int(wire.Lines.CHANNEL))
_C8, _ZERO = tl.constexpr(int(wire.Encoding.C8)), tl.constexpr(int(wire.Encoding.ZERO))
_INFINITY = tl.constexpr(float("inf"))
# Where a record's fields lie. A kernel can see only globals that are constants themselves.
_AT = Record(*map(tl.constexpr, range(len(Record._fields))))
_CACHE, _INVERSE, _WIRE, _FIRST_TILE = _AT.cache, _AT.inverse, _AT.wire, _AT.first_tile
_LINES, _ENCODING, _HEADS = _AT.lines, _AT.encoding, _AT.heads
_START, _STOP, _READ_START, _READ_STOP = _AT.start, _AT.stop, _AT.read_start, _AT.read_stop
_TOKEN_BYTES, _TILE_BYTES = _AT.token_bytes, _AT.tile_bytes

# Places in the table. The compiler would otherwise make a kernel for each way that they divide by 16.
_PLACES = ("owners", "blocks")


@triton.jit(do_not_specialize=_PLACES)
def pack(table, owners, blocks, FORM: tl.constexpr, WIRE: tl.constexpr, INVERSE: tl.constexpr):
    """WIRE is the runs' dtype, and INVERSE that of their static scales."""
    run = table + tl.load(table + owners + tl.program_id(0))
    if tl.load(run + _LINES) == _CHANNEL:
        _pack(table, run, table + blocks, FORM, WIRE, INVERSE, True)
    else:
        _pack(table, run, table + blocks, FORM, WIRE, INVERSE, False)


@triton.jit(do_not_specialize=_PLACES)
def unpack(table, owners, blocks, FORM: tl.constexpr):
    run = table + tl.load(table + owners + tl.program_id(0))
    if tl.load(run + _LINES) == _CHANNEL:
        _unpack(run, table + blocks, FORM, True)
    else:
        _unpack(run, table + blocks, FORM, False)


@triton.jit
def _pack(
    status,
    run,
    blocks,
    FORM: tl.constexpr,
    WIRE: tl.constexpr,
    INVERSE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
):
    cells, read, head, tile, skipped, count = _locate(run, blocks, FORM, BY_CHANNEL)
    bits = tl.load(cells, mask=read, other=0)
    if FORM.dtype == INT8:
        _store(tile, skipped, count, bits, FORM, INT8, BY_CHANNEL)
    else:
        values = widen(bits, FORM.dtype)
        if overflows(values, WIRE):
            tl.store(status, 1)
        if WIRE == INT8:
            steps = _static(status, run, head, values, FORM, INVERSE, BY_CHANNEL)
            _store(tile, skipped, count, steps, FORM, INT8, BY_CHANNEL)
        elif tl.load(run + _ENCODING) == _C8:
            _pack_c8(run, tile, skipped, count, values, read, FORM, BY_CHANNEL)
        elif FORM.dtype == WIRE:
            _store(tile, skipped, count, bits, FORM, WIRE, BY_CHANNEL)
        else:
            _store(tile, skipped, count, narrow(values, WIRE), FORM, WIRE, BY_CHANNEL)


@triton.jit
def _static(status, run, head, values, FORM: tl.constexpr, INVERSE: tl.constexpr, BY_CHANNEL: tl.constexpr):
    _, channels = _share(FORM, BY_CHANNEL)
    inverses = pointer(tl.load(run + _INVERSE), INVERSE, 1) + head * FORM.width
    inverse = widen(tl.load(inverses + channels, mask=channels < FORM.width, other=0), INVERSE)
    if FORM.dtype != INVERSE:
        values = widen(narrow(values, INVERSE), INVERSE)
    steps = widen(narrow(values * inverse, INVERSE), INVERSE)
    clipped = tl.sum(((steps >= 127.5) | (steps < -128.5)).to(tl.int32))
    if clipped > 0:
        tl.atomic_add(status + 1, clipped.to(tl.int64), sem="relaxed")
    return narrow(tl.minimum(tl.maximum(steps, -128.0), 127.0), INT8)


@triton.jit
def _pack_c8(run, tile, skipped, count, values, read, FORM: tl.constexpr, BY_CHANNEL: tl.constexpr):
    scales, present, body = _header(run, tile, skipped, count, FORM, BY_CHANNEL)
    if BY_CHANNEL:
        low = tl.min(tl.where(read, values, _INFINITY), 0, keep_dims=True)
        high = tl.max(tl.where(read, values, -_INFINITY), 0, keep_dims=True)
        offset = low * 0.5 + high * 0.5 + 0.0
        tl.store(scales + FORM.width, offset, mask=present)
        reach = tl.maximum(high - offset, offset - low)
        values -= offset
    else:
        reach = tl.max(tl.abs(values), 1, keep_dims=True)
    scale = tl.maximum(reach * _STEP, _MIN_SCALE)
    tl.store(scales, scale, mask=present)
    # The `/` operator is approximate on a GPU.
    steps = values * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    _store(body, skipped, count, narrow(steps, INT8), FORM, INT8, BY_CHANNEL)


@triton.jit
def _unpack(run, blocks, FORM: tl.constexpr, BY_CHANNEL: tl.constexpr):
    cells, written, _, tile, skipped, count = _locate(run, blocks, FORM, BY_CHANNEL)
    encoding = tl.load(run + _ENCODING)
    if encoding == _ZERO:
        tl.store(cells, 0, mask=written)
    elif encoding != _C8:
        tl.store(cells, _load(tile, skipped, count, FORM, FORM.dtype, BY_CHANNEL), mask=written)
    elif FORM.dtype != INT8:
        scales, present, body = _header(run, tile, skipped, count, FORM, BY_CHANNEL)
        steps = _load(body, skipped, count, FORM, INT8, BY_CHANNEL)
        values = steps.to(tl.float32) * tl.load(scales, mask=present, other=0.0)
        if BY_CHANNEL:
            values += tl.load(scales + FORM.width, mask=present, other=0.0)
        values = tl.minimum(tl.maximum(values, -FORM.largest), FORM.largest)
        tl.store(cells, narrow(values, FORM.dtype), mask=written)


@triton.jit
def _share(FORM: tl.constexpr, BY_CHANNEL: tl.constexpr):
    """This program's tokens, counted within their group, and its channels."""
    if BY_CHANNEL:
        tokens = tl.arange(0, _GROUP)
        channels = tl.program_id(1) * FORM.channels + tl.arange(0, FORM.channels)
    else:
        tokens = tl.program_id(1) * FORM.tokens + tl.arange(0, FORM.tokens)
        channels = tl.arange(0, FORM.padded_width)
    return tokens[:, None], channels[None, :]


@triton.jit
def _locate(run, blocks, FORM: tl.constexpr, BY_CHANNEL: tl.constexpr):
    """The cache's cells and their mask, the head within the run, and the tile: its address in the wire, how
    many of its group's tokens come before it, and how many it has."""
    start, heads = tl.load(run + _START).to(tl.int32), tl.load(run + _HEADS).to(tl.int32)
    index = tl.program_id(0) - tl.load(run + _FIRST_TILE).to(tl.int32)
    group, head = index // heads, index % heads
    origin = (start // _GROUP + group) * _GROUP
    first = tl.maximum(start, origin)
    count = tl.minimum(tl.load(run + _STOP).to(tl.int32), origin + _GROUP) - first
    token_bytes, tile_bytes = tl.load(run + _TOKEN_BYTES), tl.load(run + _TILE_BYTES)
    earlier = heads * ((first - start) * token_bytes + group * tile_bytes)
    tile = tl.load(run + _WIRE) + earlier + head * (count * token_bytes + tile_bytes)

    tokens, channels = _share(FORM, BY_CHANNEL)
    tokens += origin
    read = tokens >= tl.load(run + _READ_START).to(tl.int32)
    read &= tokens < tl.load(run + _READ_STOP).to(tl.int32)
    block, row = tl.load(blocks + tokens // FORM.block_size, mask=read, other=0), tokens % FORM.block_size
    rows = block * FORM.block_stride + head.to(tl.int64) * FORM.head_stride
    rows += (row // FORM.tile_tokens).to(tl.int64) * FORM.token_tile_stride
    rows += row % FORM.tile_tokens * FORM.token_stride
    if FORM.tile_channels == FORM.width:
        columns = channels * FORM.channel_stride
    else:
        columns = channels // FORM.tile_channels * FORM.channel_tile_stride
        columns += channels % FORM.tile_channels * FORM.channel_stride
    cache = pointer(tl.load(run + _CACHE), FORM.dtype, FORM.alignment)
    return cache + rows + columns, read & (channels < FORM.width), head, tile, first - origin, count


@triton.jit
def _header(run, tile, skipped, count, FORM: tl.constexpr, BY_CHANNEL: tl.constexpr):
    """This program's scales in a C8 tile, their mask, and the address of the tile's lines."""
    tokens, channels = _share(FORM, BY_CHANNEL)
    scales = tile.to(tl.pointer_type(tl.float32))
    if BY_CHANNEL:
        # Not 8 * FORM.width: Triton 3.8 would fold a constant into the pointer, and lose its alignment.
        return scales + channels, channels < FORM.width, tile + tl.load(run + _TILE_BYTES)
    else:
        tokens -= skipped
        return scales + tokens, (tokens >= 0) & (tokens < count), tile + 4 * count


@triton.jit
def _lines(
    address,
    skipped,
    count,
    FORM: tl.constexpr,
    DTYPE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    WHOLE: tl.constexpr,
):
    """This program's values in the wire, and their mask. Only a whole tile can move in vectors."""
    tokens, channels = _share(FORM, BY_CHANNEL)
    first, present = pointer(address, DTYPE, _VECTOR if WHOLE else 1), channels < FORM.width
    if WHOLE:
        count = _GROUP
    else:
        tokens -= skipped
        present &= (tokens >= 0) & (tokens < count)
    if BY_CHANNEL:
        return first + channels * count + tokens, present
    else:
        return first + tokens * FORM.width + channels, present


@triton.jit
def _store(address, skipped, count, bits, FORM: tl.constexpr, DTYPE: tl.constexpr, BY_CHANNEL: tl.constexpr):
    if (count == _GROUP) & (address % _VECTOR == 0):
        cells, present = _lines(address, skipped, count, FORM, DTYPE, BY_CHANNEL, True)
        tl.store(cells, bits, mask=present)
    else:
        cut, kept = _lines(address, skipped, count, FORM, DTYPE, BY_CHANNEL, False)
        tl.store(cut, bits, mask=kept)


@triton.jit
def _load(address, skipped, count, FORM: tl.constexpr, DTYPE: tl.constexpr, BY_CHANNEL: tl.constexpr):
    if (count == _GROUP) & (address % _VECTOR == 0):
        cells, present = _lines(address, skipped, count, FORM, DTYPE, BY_CHANNEL, True)
        bits = tl.load(cells, mask=present, other=0)
    else:
        cut, kept = _lines(address, skipped, count, FORM, DTYPE, BY_CHANNEL, False)
        bits = tl.load(cut, mask=kept, other=0)
    return bits
