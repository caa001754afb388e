"""Hand-over time against stock: the time to the first token through a pair, less that of one plain engine.

Stock is vLLM's own MooncakeConnector behind `vllm-router`. Everything runs in a private network namespace,
whose loopback is shaped for the slow link. Two timings of one prefill differ by more than a fast hand-over
takes, so a *warm* row has the prompt in the prefix cache of prefill and of the plain engine; decode never
has it. vLLM recomputes the last block of a cached prompt, so the loopback row's prompt is one token longer,
which leaves just that token to compute. It also makes stock send one block more.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from benchmarks import servers
from benchmarks.servers import MODEL, Server
from kvbaton.cli.machine import this_machine

SLOW_SHARE = 0.77  # of the rate at which prefill makes KV
BF16 = this_machine(2).native_bf16
TOKENS = 2048 if BF16 else 1024
TOKEN_BYTES = 30 * 2 * 3 * 64 * (2 if BF16 else 4)
PROMPT = random.Random(0).choices(range(20, 49000), k=2049)
DEV = {"VLLM_SERVER_DEV_MODE": "1"}  # for /reset_prefix_cache
_INSIDE = "KVBATON_BENCHMARK_NAMESPACE"


@dataclass(frozen=True)
class Side:
    front: Server
    prefill: Server
    decode: Server | None = None

    def first_token_seconds(self, warm: bool, tokens: int = TOKENS) -> float:
        for engine in (self.decode, None if warm else self.prefill):
            if engine:
                engine.post("/reset_prefix_cache").close()
        before = self._received()
        # Lets engines that have just worked go back to sleep.
        time.sleep(0.2)
        body = {"model": MODEL, "prompt": PROMPT[:tokens], "max_tokens": 1, "temperature": 0, "stream": True}
        began = time.perf_counter()
        with self.front.post("/v1/completions", body) as response:
            first = response.readline()
            seconds = time.perf_counter() - began
            response.read()
        assert b'"choices"' in first, first
        assert not self.decode or self._received() - before >= tokens - 1, "the KV did not travel"
        return seconds

    def _received(self) -> float:
        name = "vllm:prompt_tokens_by_source_total"
        return self.decode.metric(name, source="external_kv_transfer") if self.decode else 0


@contextlib.contextmanager
def fleet(ours: bool, args: Sequence[str] = ()) -> Iterator[dict[str, Side]]:
    with contextlib.ExitStack() as stack:
        start, bootstrap = stack.enter_context, servers.free_port()
        variables = {**DEV, "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(bootstrap)}
        plain = start(servers.engine("plain", "decode", args, **variables))
        pairs = {
            kind: [start(servers.engine(kind, role, args, **variables)) for role in ("prefill", "decode")]
            for kind in (("stock", "ours") if ours else ("stock",))
        }
        for engine in (plain, *(engine for pair in pairs.values() for engine in pair)):
            engine.wait()
        prefill, decode = pairs["stock"]
        sides = {"plain": Side(plain, plain)}
        sides["stock"] = Side(start(servers.stock_router(prefill, bootstrap, decode)), prefill, decode)
        sides["stock"].front.wait()
        for codec in ("c8", "none") if ours else ():
            sides[codec] = Side(start(servers.our_router(*pairs["ours"], codec)), *pairs["ours"])
            sides[codec].front.wait("/ready")
        for side in sides.values():
            side.first_token_seconds(warm=True, tokens=TOKENS + 1)
        yield sides


@contextlib.contextmanager
def shaped(bits_per_second: float) -> Iterator[None]:
    """With a network's packets, since the bucket must hold a whole one and loopback's are 64 KiB."""
    run("ip link set lo mtu 9000")
    run(f"tc qdisc add dev lo root tbf rate {bits_per_second:.0f} burst 70k latency 50ms")
    try:
        yield
    finally:
        run("tc qdisc del dev lo root; ip link set lo mtu 65536")


def run(commands: str) -> None:
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    for command in commands.split(";"):
        subprocess.run(command.split(), check=True, env={"PATH": path})


def compare(title: str, sides: dict[str, Side], rounds: int, warm: bool, tokens: int = TOKENS) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            seconds[name].append(side.first_token_seconds(warm, tokens))
    plain = statistics.median(seconds.pop("plain"))
    stock = statistics.median(seconds["stock"]) - plain
    print(f"{title}, median of {rounds}; one plain engine takes {plain:.3f} s")
    for name, found in seconds.items():
        low, middle, high = (pick(found) - plain for pick in (min, statistics.median, max))
        print(
            f"  {name:6} adds {middle:6.3f} s ({low:.3f} to {high:.3f})   {middle / stock:.2f} of stock",
            flush=True,
        )


def compare_links(sides: dict[str, Side], rate: float) -> None:
    compare("Loopback, warm", sides, 25, warm=True, tokens=TOKENS + 1)
    sides = {name: side for name, side in sides.items() if name != "none"}
    with shaped(rate):
        compare(f"{rate / 1e6:.0f} Mbit/s, warm", sides, 5, warm=True)
        compare(f"{rate / 1e6:.0f} Mbit/s, cold", sides, 15, warm=False)


def main() -> None:
    if _INSIDE not in os.environ:
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        argv = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "benchmarks.handover"]
        os.execvpe(argv[0], argv, {**os.environ, _INSIDE: "1", "HF_HUB_OFFLINE": "1"})
    run("ip link set lo up")
    print(f"{MODEL}, {TOKENS} tokens, {'bf16' if BF16 else 'fp32'}")
    with fleet(ours=True) as sides:
        decode = sides["c8"].decode
        assert decode
        names = ("kvbaton_transfer_bytes_total", "kvbaton_transfer_raw_bytes_total")
        before = [decode.metric(name) for name in names]
        sides["c8"].first_token_seconds(warm=True, tokens=2048)
        wire, raw = (decode.metric(name) - earlier for name, earlier in zip(names, before, strict=True))
        assert raw == 2047 * TOKEN_BYTES
        print(f"Bytes on the wire with c8, 2048 tokens: {wire / raw:.4f} of the raw cache")
        prefill = statistics.median(sides["plain"].first_token_seconds(warm=False) for _ in range(3))
        rate = SLOW_SHARE * TOKENS * TOKEN_BYTES * 8 / prefill
        compare_links(sides, rate)
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        print("An fp8 cache was not timed: vLLM needs AVX-512 for it")
        return
    print("Stock with an fp8 cache, on the same links")
    with fleet(ours=False, args=("--kv-cache-dtype", "fp8")) as sides:
        compare_links(sides, rate)


if __name__ == "__main__":
    main()
