"""A real decode engine's step and capacity, with a C8 cache against vLLM's own backend.

One prefill engine computes a prompt once, and hands it to a decode engine for each of 8 sequences. Decode has
no prefix cache, so the sequences share no blocks. A step's time is the median gap between a stream's tokens
while all 8 run. The engine in each float dtype has a trial, and the fastest then takes turns with a C8 engine
in the same dtype.
"""

import contextlib
import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks import servers
from benchmarks.servers import MODEL, Server
from kvbaton.spec.cache import SCALES_VARIABLE

SEQUENCES, CONTEXT, ROUNDS = 8, 2048, 5
NEW_TOKENS = 48
# Decode is handed all but the last token, and prefill finds those in whole blocks of its prefix cache.
PROMPT = random.Random(0).choices(range(20, 49000), k=CONTEXT + 1)
STEP_TARGET, CAPACITY_TARGET = 1.25, 1.9


@dataclass(frozen=True)
class Side:
    decode: Server
    router: Server

    def step_seconds(self) -> float:
        before = self._received()
        with ThreadPoolExecutor(SEQUENCES) as pool:
            streams = list(pool.map(self._token_times, range(SEQUENCES)))
        assert self._received() - before == SEQUENCES * CONTEXT, "the KV did not travel"
        assert not self.decode.metric("vllm:num_preemptions_total"), "the sequences did not fit"
        together = [at for at in max(streams) if at <= min(times[-1] for times in streams)]
        assert len(together) > NEW_TOKENS // 4, "the sequences hardly ran together"
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(together))

    def capacity(self) -> int:
        """Tokens, by the engine's own account of the blocks that it has allocated."""
        with urllib.request.urlopen(f"{self.decode.url}/metrics", timeout=60) as response:
            line = next(line for line in response if line.startswith(b"vllm:cache_config_info"))
        info = dict(re.findall(r'(\w+)="([^"]*)"', line.decode()))
        return int(info["num_gpu_blocks"]) * int(info["block_size"])

    def _token_times(self, _: int) -> list[float]:
        # With the ids, a token that completes no character has an event too.
        options = {"temperature": 0, "ignore_eos": True, "stream": True, "return_token_ids": True}
        body = {"model": MODEL, "prompt": PROMPT, "max_tokens": NEW_TOKENS, **options}
        with self.router.post("/v1/completions", body) as response:
            events = [(time.perf_counter(), line[5:]) for line in response if line.startswith(b"data: {")]
        return [at for at, event in events for _ in json.loads(event)["choices"][0]["token_ids"] or ()]

    def _received(self) -> float:
        return self.decode.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


def side(stack: contextlib.ExitStack, prefill: Server, dtype: str, **variables: str) -> Side:
    """Started, and not yet ready."""
    args = ("--dtype", dtype, "--no-enable-prefix-caching")
    decode = stack.enter_context(servers.engine("ours", "decode", args, **variables))
    return Side(decode, stack.enter_context(servers.our_router(prefill, decode, "c8")))


def warm_up(prefill: Server, *sides: Side) -> None:
    prefill.wait()
    prefill.post("/v1/completions", {"model": MODEL, "prompt": PROMPT, "max_tokens": 1}).close()
    for one in sides:
        one.decode.wait()
        one.router.wait("/ready")


def main() -> int:
    with contextlib.ExitStack() as stack:
        scales = f"{stack.enter_context(tempfile.TemporaryDirectory())}/scales.safetensors"
        prefill = stack.enter_context(servers.engine("ours", "prefill"))
        floats = {dtype: side(stack, prefill, dtype) for dtype in ("float32", "bfloat16", "float16")}
        calibrate = [*servers.KVBATON, "calibrate", MODEL, "--tokens", "2048", "--output", scales]
        subprocess.run(calibrate, check=True, stdout=subprocess.DEVNULL)
        warm_up(prefill, *floats.values())
        trials = {dtype: one.step_seconds() for dtype, one in floats.items()}
        print("Trial:", ", ".join(f"{dtype} {seconds * 1e3:.0f} ms" for dtype, seconds in trials.items()))

        fastest = min(trials, key=trials.__getitem__)
        c8 = side(stack, prefill, fastest, **{SCALES_VARIABLE: scales})
        warm_up(prefill, c8)
        rounds = [(c8.step_seconds(), floats[fastest].step_seconds()) for _ in range(ROUNDS)]
        held, yardstick = c8.capacity(), floats["bfloat16"].capacity()

    ours, theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratios = sorted(one / other for one, other in rounds)
    step, capacity = statistics.median(ratios), held / yardstick
    print(
        f"Step in {fastest}: C8 {ours * 1e3:.0f} ms, vLLM's backend {theirs * 1e3:.0f} ms. Ratio {step:.2f} "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f} over {ROUNDS} rounds), target at most {STEP_TARGET}"
    )
    print(f"Tokens held: C8 {held:,}, bf16 {yardstick:,}. Ratio {capacity:.2f}, target {CAPACITY_TARGET}")
    met = step <= STEP_TARGET and capacity >= CAPACITY_TARGET
    print("Both met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
