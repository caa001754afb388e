"""`kvbaton bench` against `vllm bench serve`: the same trace on the same vLLM server, in turns.

    python -m benchmarks.agreement [ROUNDS]

The engine has a tiny model and waits out each step (`paced.py`), so its speed is the same for both clients.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import fidelity, load, servers
from kvbaton.bench.workload import poisson

REQUESTS, RATE, CACHE_TOKENS = 60, 3, 2**16
LIMITS = ("ttft:300", "tpot:70")
# The `vllm` command looks up its package's version first, and the CPU build's package has another name.
_BENCH_SERVE = """
from vllm.benchmarks import serve
serve.add_cli_args(parser := serve.FlexibleArgumentParser())
serve.main(parser.parse_args())
"""
_TOTALS = ("completed", "total_input_tokens", "total_output_tokens")
_RATES = ("request_throughput", "output_throughput", "request_goodput")
_LATENCIES = [(name, figure) for name in ("ttft", "itl", "tpot", "e2el") for figure in ("mean", "p50", "p99")]


def write(trace: Path) -> None:
    source, rows = random.Random(0), []
    for number, at in enumerate(poisson(REQUESTS, RATE)):
        tokens = source.randint(520, 1024)
        row = {"timestamp": round(at * 1000), "input_length": tokens, "output_length": source.randint(8, 40)}
        rows.append(row | {"hash_ids": [number % 20, 100 + number]})
    trace.write_text("\n".join(map(json.dumps, rows)))


def ours(url: str, trace: Path) -> dict[str, float]:
    argv = [*servers.KVBATON, "bench", url, "--trace", str(trace), "--json", "--goodput", *LIMITS]
    found = json.loads(subprocess.check_output(argv))["servers"][0]["results"]
    return found | {f"{figure}_{name}_ms": found[f"{name}_ms"][figure] for name, figure in _LATENCIES}


def theirs(url: str, trace: Path) -> dict[str, float]:
    saved = trace.with_name("result.json")
    argv = [
        *(sys.executable, "-c", _BENCH_SERVE, "--base-url", url),
        *("--model", servers.MODEL, "--ignore-eos", "--num-prompts", str(REQUESTS), "--goodput", *LIMITS),
        *("--dataset-name", "timed_trace", "--dataset-path", str(trace), "--self-timed"),
        *("--timed-trace-chunk-hash-size", "512", "--timed-trace-sec-multiplier", "0.001"),
        *("--percentile-metrics", "ttft,itl,tpot,e2el", "--metric-percentiles", "50,99"),
        *("--save-result", "--result-filename", str(saved)),
    ]
    # Its prompts come of `hash`, so under a fixed seed a later round would find them cached.
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "PYTHONHASHSEED": "random"}
    if (ran := subprocess.run(argv, env=env, capture_output=True, text=True)).returncode:
        raise SystemExit(f"vllm bench serve failed:\n{ran.stderr[-4000:]}")
    return json.loads(saved.read_text())


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, fidelity.engine("decode", CACHE_TOKENS) as engine:
        write(trace := Path(folder, "trace.jsonl"))
        engine.wait()
        load.arrive(engine, [0] * 4, 600, 4)  # an engine's first request is slow
        pairs = [(ours(engine.url, trace), theirs(engine.url, trace)) for _ in range(rounds)]
    print(f"Medians of {rounds} rounds; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    print(f"{'':22}{'kvbaton':>10}{'vllm':>10}{'ratio':>7}   each round")
    for key in (*_TOTALS, *_RATES, *(f"{figure}_{name}_ms" for name, figure in _LATENCIES)):
        mine, other = (statistics.median(each[key] for each in side) for side in zip(*pairs, strict=True))
        each = ", ".join(f"{a[key]:.4g} / {b[key]:.4g}" for a, b in pairs)
        print(f"{key:22}{mine:10.5g}{other:10.5g}{mine / other if other else float('nan'):7.2f}   {each}")
    if any(mine[key] != other[key] for mine, other in pairs for key in _TOTALS):
        raise SystemExit("The two did not offer the same load.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
