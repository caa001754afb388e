"""Attention alone over a C8 cache, against vLLM's CPU kernel in each float dtype.

A step writes its tokens and attends in every layer, over scattered blocks. Sides take turns, each starts with
the processor's caches cold, and each keeps its best time: the thread's own CPU time, if there is one thread.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from vllm import _custom_ops as ops
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

from kvbaton.kernels.attention import Batch, C8Attention
from kvbaton.kernels.wire import FLOATS

BLOCK = 128


class Case(NamedTuple):
    layers: int
    heads: int
    group: int
    width: int
    sequences: int
    context: int
    queries: int = 1


CASES = {
    "135M, 8 x 2,048": Case(30, 3, 3, 64, 8, 2048),
    "135M, 1 x 8,192": Case(30, 3, 3, 64, 1, 8192),
    "8B (4 layers), 8 x 2,048": Case(4, 8, 4, 128, 8, 2048),
    "135M (4 layers), a prompt of 2,048": Case(4, 3, 3, 64, 1, 2048, 2048),
}


def step(case: Case, dtype: torch.dtype, c8: bool) -> Callable[[], None]:
    torch.manual_seed(0)
    blocks, tokens, scale = case.context // BLOCK, case.sequences * case.queries, case.width**-0.5
    table = torch.randperm(case.sequences * blocks).view(-1, blocks)
    slots = (table[..., None] * BLOCK + torch.arange(BLOCK)).flatten(1)[:, -case.queries :].flatten().clone()
    starts = torch.arange(0, tokens + 1, case.queries).int()
    batch = Batch(starts, torch.full((case.sequences,), case.context).int(), table.int())
    query, output = torch.randn(2, tokens, case.heads * case.group, case.width).to(dtype)
    keys, values = torch.randn(2, tokens, case.heads, case.width).to(dtype)
    filled = torch.randn(table.numel(), case.heads, BLOCK, 2 * case.width)
    filled = (filled * 25).round().clamp(-128, 127).char() if c8 else filled.to(dtype)
    caches = [filled.clone() for _ in range(case.layers)]
    attention = C8Attention(torch.full((2, case.heads, case.width), 25, dtype=dtype), case.group, scale)
    isa = _get_attn_isa(dtype, BLOCK, case.width)

    def ours() -> None:
        for cache in caches:
            attention.write(cache, keys, values, slots)
            attention.attend(cache, query, batch, output)

    def vllms() -> None:
        plan = ops.cpu_attn_get_scheduler_metadata(
            case.sequences, query.shape[1], case.heads, case.width, batch.lengths, dtype, starts,
            causal=True, sliding_window_size=-1, isa=isa, enable_kv_split=True,
        )  # fmt: skip
        for cache in caches:
            halves = cache.view(*cache.shape[:2], 2 * BLOCK, -1).chunk(2, dim=2)
            ops.cpu_attn_reshape_and_cache(keys, values, *halves, slots, isa)
            ops.cpu_attention_with_kv_cache(
                query, *halves, output, starts, batch.lengths, scale, causal=True, alibi_slopes=None,
                sliding_window=-1, block_table=batch.table, softcap=0, scheduler_metadata=plan, s_aux=None,
            )  # fmt: skip

    return ours if c8 else vllms


def best_seconds(case: Case, repeats: int = 7) -> dict[str, float]:
    """By side: `c8`, with fp32 queries, and the name of each float dtype."""
    sides = {"c8": step(case, torch.float32, True)}
    sides |= {str(dtype).removeprefix("torch."): step(case, dtype, False) for dtype in FLOATS}
    best, ballast = dict.fromkeys(sides, float("inf")), torch.ones(64 << 20)
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    for _ in range(repeats):
        for name, run in sides.items():
            ballast.sum()
            started = clock()
            run()
            best[name] = min(best[name], clock() - started)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(parser.parse_args().threads)
    print("| Step | C8 | fp32 | bf16 | fp16 | C8 against the fastest |\n" + "|---" * 6 + "|")
    for name, case in CASES.items():
        ours, *floats = best_seconds(case).values()
        cells = [f"{seconds * 1e3:.1f} ms" for seconds in (ours, *floats)]
        print(f"| {name} | {' | '.join(cells)} | {ours / min(floats):.2f} |", flush=True)


if __name__ == "__main__":
    main()
