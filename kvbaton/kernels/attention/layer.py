"""The Python side of attention: one layer's scales, and the checks that make addresses safe to pass."""

import ctypes
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import binding

from kvbaton.kernels.attention import jobs, loops
from kvbaton.kernels.attention.loops import LANES
from kvbaton.kernels.cpu import compiled
from kvbaton.kernels.wire import DTYPES

MULTIPLE = LANES  # of which a head's channels and a block's tokens must be
_TILE_ROWS = 24  # query rows that read a block while it is in the processor's first cache
_GRAIN = 16  # tokens that are worth waking a thread for, to write or merge
# Float32 sums that a loop keeps in registers: half of what there is room for.
_REGISTERS = 256 if binding.get_host_cpu_features().get("avx512f") else 64
_VERSION = compiled.fingerprint(Path(jobs.__file__), Path(loops.__file__))
_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}


class Batch(NamedTuple):
    """A step's sequences, as int32 tensors. Their queries are their last tokens, and attend causally."""

    starts: torch.Tensor  # [sequences + 1]: where each one's queries begin among the step's
    lengths: torch.Tensor  # [sequences], with this step's tokens
    table: torch.Tensor  # [sequences, any]: their blocks


class C8Attention:
    """One layer on one rank. One thread at a time may call it, and torch's threads do the work.

    A cache is int8 [block, head, token, 2 * channel] by its shape, and in truth holds the pages of `jobs`.
    """

    def __init__(self, inverses: torch.Tensor, group: int, softmax_scale: float) -> None:
        """`inverses` is [K or V, head, channel] in the model's dtype. `group` query heads share a head."""
        self.inverses = inverses
        self.clipped = 0  # of all the values that `write` has stored
        _, self._heads, self._width = inverses.shape
        self._group = group
        self._inverses = inverses.float().contiguous()
        self._scales = 1 / self._inverses
        self._scales[0] *= softmax_scale * math.log2(math.e)
        self._run = _load()
        job = np.zeros(1, jobs.JOB)
        self._fields, self._job = job[0], job.ctypes.data
        self._set(heads=self._heads, group=group, width=self._width, registers=_REGISTERS)
        self._set(dtype=DTYPES.index(inverses.dtype), itemsize=inverses.element_size())
        self._set(inverses=self._inverses.data_ptr(), scales=self._scales.data_ptr())

    def write(
        self, cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
    ) -> None:
        """Quantize [token, head, channel] into int64 `slots`: block * size + row, or negative for none."""
        tokens = len(slots)
        keys, values = (self._rows(rows, tokens, self._heads) for rows in (keys, values))
        _check(slots, torch.int64, (tokens,))
        self._open(cache)
        self._set(keys=keys.data_ptr(), key_pitch=_pitch(keys), slots=slots.data_ptr())
        self._set(values=values.data_ptr(), value_pitch=_pitch(values), tokens=tokens)
        self._launch(jobs.WRITE, tokens, _GRAIN)
        self.clipped = int(self._fields["clipped"])

    def attend(self, cache: torch.Tensor, query: torch.Tensor, batch: Batch, output: torch.Tensor) -> None:
        """`query` and `output` are [token, query head, channel]. Rows past the batch's are left alone."""
        starts, lengths, table = batch
        sequences = len(lengths)
        _check(starts, torch.int32, (sequences + 1,))
        _check(lengths, torch.int32, (sequences,))
        _check(table, torch.int32, (sequences, table.shape[1]))
        tokens, threads = int(starts.numpy()[-1]), torch.get_num_threads()
        if not tokens:
            return
        query = self._rows(query, tokens, self._heads * self._group)
        if self._rows(output, tokens, self._heads * self._group) is not output:
            raise ValueError(f"each token's output must be contiguous, but its strides are {output.stride()}")
        self._open(cache)

        # A few long sequences would leave threads idle, so then each context is attended to in parts.
        tile = max(1, _TILE_ROWS // self._group)
        tasks = self._heads * max(sequences, tokens // tile)
        parts = 1 if threads == 1 else -(-4 * threads // tasks)
        states = torch.empty(parts, self._heads, tokens, self._group, self._width + 2 * LANES, **_FLOATS)
        scratch = torch.empty(threads, tile * self._group, self._width + cache.shape[2], **_FLOATS)
        self._set(query=query.data_ptr(), query_pitch=_pitch(query), tokens=tokens, taken=0)
        self._set(output=output.data_ptr(), output_pitch=_pitch(output), tile=tile, parts=parts)
        self._set(starts=starts.data_ptr(), lengths=lengths.data_ptr(), sequences=sequences)
        self._set(table=table.data_ptr(), table_pitch=_pitch(table), table_width=table.shape[1])
        self._set(states=states.data_ptr(), scratch=scratch.data_ptr())
        self._launch(jobs.ATTEND, threads, 1)
        self._launch(jobs.MERGE, tokens, _GRAIN)

    def _open(self, cache: torch.Tensor) -> None:
        blocks, _, size, _ = cache.shape
        _check(cache, torch.int8, (blocks, self._heads, size, 2 * self._width))
        block_pitch, head_pitch, row_pitch, _ = cache.stride()
        if size % MULTIPLE or self._width % MULTIPLE or row_pitch != 2 * self._width:
            raise ValueError(
                f"a page must be contiguous, with tokens and channels in multiples of {MULTIPLE}, "
                f"but the cache is {list(cache.shape)} with strides {cache.stride()}"
            )
        self._set(cache=cache.data_ptr(), block_pitch=block_pitch, head_pitch=head_pitch)
        self._set(blocks=blocks, block_size=size, faults=0)

    def _rows(self, rows: torch.Tensor, tokens: int, heads: int) -> torch.Tensor:
        """`rows`, or a copy if a token's values do not lie side by side."""
        if rows.stride()[1:] != (self._width, 1):
            rows = rows.contiguous()
        _check(rows, self.inverses.dtype, (max(tokens, rows.shape[0]), heads, self._width))
        return rows

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._fields[name] = value

    def _launch(self, stage: int, count: int, grain: int) -> None:
        self._fields["stage"] = stage
        if self._run(count, grain, self._job):
            raise RuntimeError("torch could not run attention on its threads")
        if self._fields["faults"]:
            raise ValueError(
                f"a slot or a block table leads outside the cache's {self._fields['blocks']} blocks"
            )


def _check(tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    adjacent = tensor.stride(-1) == 1 or shape[-1] < 2
    if tensor.dtype != dtype or tensor.shape != shape or not adjacent or not tensor.is_cpu:
        raise ValueError(
            f"attention wants {dtype} {list(shape)} on the CPU, with a last stride of 1, but got "
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}, with strides {tensor.stride()}"
        )


def _pitch(rows: torch.Tensor) -> int:
    return rows.stride(0) * rows.element_size()


@functools.cache
def _load() -> Callable[[int, int, int], int]:
    """`jobs.run` under torch's parallel loop. A pool of our own would fight the engine's for its cores."""
    signature = numba.void(*[numba.int64] * 3)
    code = compiled.machine_code(jobs.run, signature, _VERSION).get_compile_result(signature)
    callback = numba.types.CompileResultWAP(code)
    parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # of torch's stable C interface
    parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return lambda count, grain, job: int(parallel_for(0, count, grain, callback.address, job))


def precompile() -> None:
    """Fill the cache, so that no engine's start-up waits for the compiler."""
    _load()
