"""Kimi K3's attention residuals, scored by a matrix-vector product and by a broadcast product.

The broadcast form is the leanest of its kind: its candidates come already stacked, and its one large
temporary is their product with the weight, beside a float32 copy if they are narrower. Scratch is the rise in
the process's peak resident memory, less the result. Sides take turns, and each keeps its best time and its
largest scratch. The default sizes need 14 GiB.
"""

import argparse
import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from kvbaton.plugins.kimi_k3.residuals import mix

EPSILON = 1e-5


def broadcast(stacked: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`stacked` is [token, candidate, channel]."""
    values = stacked.float()
    mean_squares = torch.linalg.vector_norm(values, dim=-1).square() / values.shape[-1]
    scores = (values * weight).sum(-1) * torch.rsqrt(mean_squares + EPSILON)
    return torch.bmm(scores.softmax(-1)[:, None], values)[:, 0].to(stacked.dtype)


def resident(field: str) -> int:
    (kib,) = re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return int(kib) << 10


def measure(run: Callable[[], torch.Tensor]) -> tuple[float, int, torch.Tensor]:
    """Seconds, bytes of scratch, and a sample of the result."""
    ctypes.CDLL(None).malloc_trim(0)  # or scratch could hide in memory that an earlier run has freed
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, started = resident("VmRSS"), time.perf_counter()
    result = run()
    seconds = time.perf_counter() - started
    return seconds, resident("VmHWM") - before - result.nbytes, result[::97].clone()


def compare(dtype: torch.dtype, tokens: int, candidates: int, width: int, repeats: int) -> str:
    torch.manual_seed(0)
    stacked, weight = torch.empty(tokens, candidates, width, dtype=dtype), torch.randn(width) / width**0.5
    drawn = torch.randn(251, candidates, width)  # drawing them all would take longer than the runs
    for rows in stacked.split(len(drawn)):
        rows.copy_(drawn[: len(rows)])
    sides = (lambda: mix(stacked.unbind(1), weight, EPSILON), lambda: broadcast(stacked, weight))
    ours, theirs = zip(*([measure(side) for side in sides] for _ in range(repeats)), strict=True)
    torch.testing.assert_close(ours[0][2], theirs[0][2])
    seconds = [min(run[0] for run in runs) for runs in (ours, theirs)]
    scratch = [max(run[1] for run in runs) / 2**20 for runs in (ours, theirs)]
    return (
        f"| {str(dtype).removeprefix('torch.')} | {seconds[0]:.2f} s | {seconds[1]:.2f} s "
        f"| {seconds[1] / seconds[0]:.1f} | {scratch[0]:,.0f} MiB | {scratch[1]:,.0f} MiB "
        f"| {scratch[0] / scratch[1]:.4f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "tokens": 24576,
        "candidates": 8,
        "width": 7168,
        "repeats": 3,
        "threads": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if min(vars(args).values()) < 1 or args.candidates < 2:
        parser.error("every count must be positive, and a mixture needs two candidates")
    torch.set_num_threads(args.threads)
    print(
        "| Candidates | Ours | Broadcast | Speed-up | Our scratch | Its scratch | Ratio |\n"
        + "|---" * 7
        + "|"
    )
    for dtype in (torch.bfloat16, torch.float32):
        print(compare(dtype, args.tokens, args.candidates, args.width, args.repeats), flush=True)


if __name__ == "__main__":
    main()
