"""The compiled walks over one layer's step, each a callback that torch runs on a range of its work.

A *page* is one head of one block: K as [channel, token], then V as [token, channel]. K's scale is folded into
the query and V's into the output, so the loops between them see only the integers.
"""

from typing import Any

import numpy as np
from numba import carray

from kvbaton.kernels.attention.loops import LANES, LOWEST, ROWS, count, multiply, weigh
from kvbaton.kernels.cpu.moves import convert
from kvbaton.kernels.cpu.simd import pointer
from kvbaton.kernels.cpu.static import quantize_static
from kvbaton.kernels.cpu.tiles import compiled_inside

WRITE, ATTEND, MERGE = range(3)
_FLOAT32 = 0

# Tensors are addresses, and their pitches are in bytes. The first three fields are counted in by all threads.
_FIELDS = """
    taken clipped faults stage tokens
    cache block_pitch head_pitch blocks block_size heads group width dtype itemsize inverses scales
    keys key_pitch values value_pitch slots
    query query_pitch output output_pitch starts lengths sequences table table_pitch table_width
    tile parts registers states scratch
"""
JOB = np.dtype([(name, np.int64) for name in _FIELDS.split()])
_TAKEN, _CLIPPED, _FAULTS = 0, 8, 16


def run(begin: int, end: int, address: int) -> None:
    """Tokens [begin, end) are written or merged. To attend, the range names a thread, which takes tasks."""
    job = carray(pointer(address), 1, JOB)[0]
    if job.stage == WRITE:
        slots = carray(pointer(job.slots), job.tokens, np.int64)
        for token in range(begin, end):
            if slots[token] >= job.blocks * job.block_size:
                count(address + _FAULTS, 1)
            elif slots[token] >= 0:  # vLLM gives padding a negative slot
                count(address + _CLIPPED, _write(job, token, slots[token]))
    elif job.stage == ATTEND:
        task = count(address + _TAKEN, 1)
        while task < job.parts * job.heads * job.tokens:
            if not _attend(job, task, begin):
                count(address + _FAULTS, 1)
            task = count(address + _TAKEN, 1)
    else:
        for token in range(begin, end):
            _merge(job, token)


@compiled_inside
def _write(job: Any, token: int, slot: int) -> int:
    block, row = divmod(slot, job.block_size)
    width, size, dtype, clipped = job.width, job.block_size, job.dtype, 0
    for head in range(job.heads):
        address = job.cache + block * job.block_pitch + head * job.head_pitch
        page = carray(pointer(address), 2 * size * width, np.int8)
        # K passes through V's row, which is contiguous, on its way to its column.
        at = (size + row) * width
        source, inverse = head * width * job.itemsize, job.inverses + head * width * 4
        key, value = job.keys + token * job.key_pitch + source, job.values + token * job.value_pitch + source
        clipped += quantize_static(dtype, key, dtype, inverse, False, 1, width, address + at)
        for channel in range(width):
            page[channel * size + row] = page[at + channel]
        inverse += job.heads * width * 4
        clipped += quantize_static(dtype, value, dtype, inverse, False, 1, width, address + at)
    return clipped


@compiled_inside
def _attend(job: Any, task: int, thread: int) -> bool:
    """Fill the states of one KV head's queries in a tile of tokens, over one part of their context.

    False if the block table does not lead into the cache.
    """
    share, token = divmod(task, job.tokens)
    part, head = divmod(share, job.heads)
    starts = carray(pointer(job.starts), job.sequences + 1, np.int32)
    sequence = np.searchsorted(starts, token, side="right") - 1
    if (token - starts[sequence]) % job.tile:
        return True
    left, width, size = starts[sequence + 1] - token, job.width, job.block_size
    tokens = min(job.tile, left)
    # The tile's first token sees this many, and each later token one more.
    seen = carray(pointer(job.lengths), job.sequences, np.int32)[sequence] - left + 1
    context, rows = seen + tokens - 1, tokens * job.group
    blocks = -(-context // size)
    if blocks > job.table_width:
        return False

    scratch = job.scratch + thread * job.tile * job.group * (width + size) * 4
    queries = carray(pointer(scratch), (rows, width), np.float32)
    scores = carray(pointer(scratch + queries.size * 4), (rows, size), np.float32)
    pitch = (width + 2 * LANES) * 4
    state = job.states + task * job.group * pitch
    states = carray(pointer(state), (rows, width + 2 * LANES), np.float32)
    scales = carray(pointer(job.scales), (2, job.heads, width), np.float32)
    for nth in range(tokens):
        source = job.query + (token + nth) * job.query_pitch + head * job.group * width * job.itemsize
        convert(job.dtype, source, _FLOAT32, scratch + nth * job.group * width * 4, job.group * width)
    for row in range(rows):
        for channel in range(width):
            queries[row, channel] *= scales[0, head, channel]
        states[row, : width + LANES] = 0
        states[row, width + LANES :] = LOWEST

    table = carray(pointer(job.table + sequence * job.table_pitch), blocks, np.int32)
    pages, weights = job.cache + head * job.head_pitch, scratch + queries.size * 4
    for index in range(blocks * part // job.parts, blocks * (part + 1) // job.parts):
        if not 0 <= table[index] < job.blocks:
            return False
        keys = pages + table[index] * job.block_pitch
        values, ahead = keys + size * width, pages + table[min(index + 1, blocks - 1)] * job.block_pitch
        filled = min(size, context - index * size)
        length = min(size, -(-filled // 64) * 64)
        scores.reshape(-1)[:] = 0
        _product(job, rows, scratch, width * 4, keys, size, width, length, weights, size * 4, values)
        for row in range(rows):
            visible = seen + row // job.group - index * size
            weigh(weights + row * size * 4, length, visible, state + row * pitch, width)
        _product(job, rows, weights, size * 4, values, width, filled, width, state, pitch, ahead)
    return True


@compiled_inside
def _product(
    job: Any,
    rows: int,
    weights: int,
    weight_pitch: int,
    lines: int,
    line_pitch: int,
    depth: int,
    length: int,
    target: int,
    pitch: int,
    ahead: int,
) -> None:
    """`multiply` for any number of rows, with as many sums at once as the registers hold."""
    for row in range(0, rows, ROWS):
        height, lanes = min(ROWS, rows - row), 64
        while lanes > LANES and (length % lanes or height * lanes > job.registers):
            lanes //= 2
        own, sums = weights + row * weight_pitch, target + row * pitch
        multiply(height, lanes, own, weight_pitch, lines, line_pitch, depth, length, sums, pitch, ahead)


@compiled_inside
def _merge(job: Any, token: int) -> None:
    """Sum a token's parts into the first, and from there write its output."""
    width = job.width
    shape = (job.parts, job.heads, job.tokens, job.group, width + 2 * LANES)
    states = carray(pointer(job.states), shape, np.float32)
    scales = carray(pointer(job.scales), (2, job.heads, width), np.float32)
    for head in range(job.heads):
        for row in range(job.group):
            state = states[0, head, token, row]
            for part in range(1, job.parts):
                other = states[part, head, token, row]
                highest = max(state[-1], other[-1])
                own, theirs = np.exp2(state[-1] - highest), np.exp2(other[-1] - highest)
                for at in range(width + LANES):
                    state[at] = state[at] * own + other[at] * theirs
                state[-1] = highest
            share = np.float32(1) / state[width : width + LANES].sum()
            for channel in range(width):
                state[channel] *= share * scales[1, head, channel]
            target = job.output + token * job.output_pitch + (head * job.group + row) * width * job.itemsize
            convert(_FLOAT32, state.ctypes.data, job.dtype, target, width)
