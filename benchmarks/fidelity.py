"""The simulator's error: one trace on a real router and 2+2 real engines, and then in the simulator.

    python -m benchmarks.fidelity [TRACE] [--requests 300] [--busy 0.65] [--unpaced]

Speeds are those of `kvbaton plan --measure`, on one pair before the replay. Nothing of the replay is fitted.

The simulator gives each engine a device of its own, which engines that share cores do not have. So by default
they run a tiny model and wait out each step (`paced.py`). Their schedulers, caches, events and hand-overs are
real, and their speed is not. `--unpaced` runs the real model, and wants a core for each of five processes.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import load, policies, servers
from benchmarks.servers import Server
from kvbaton.capacity.simulator import simulate
from kvbaton.capacity.trace import Arrival, Trace, read
from kvbaton.cli.plan import measured, show_speeds
from kvbaton.protocol.descriptor import Role

BLOCK, CHUNK, SEATS, ANSWER_SCALE = 128, 2048, 32, 16
_TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_PACED = (
    "--worker-cls",
    "benchmarks.paced.PacedWorker",
    "--load-format",
    "dummy",
    "--hf-overrides",
    json.dumps(_TINY),
)
_VOCABULARY = range(20, 49000)


def sampled(trace: Trace, requests: int, longest: int) -> list[Arrival]:
    """Whole conversations, so that prefixes still recur. Each of the trace's blocks becomes one of ours."""
    chats: dict[object, list[Arrival]] = {}
    for number, each in enumerate(trace.arrivals):
        tokens = max(2, each.prompt_tokens * BLOCK // trace.block_tokens)
        if tokens <= longest:
            scaled = Arrival(each.at, tokens, min(2 + each.answer_tokens // ANSWER_SCALE, 128), each.blocks)
            chats.setdefault(tuple(each.blocks[:2]) if each.blocks[1:] else number, []).append(scaled)
    chosen: list[Arrival] = []
    for chat in random.Random(0).sample(list(chats.values()), len(chats)):
        if len(chosen) < requests:
            chosen += chat
    return sorted(chosen, key=lambda each: each.at)


def replay(front: Server, arrivals: Sequence[Arrival]) -> list[load.Timed]:
    def prompt(number: int, each: Arrival) -> list[int]:
        known = [
            token for block in each.blocks for token in random.Random(block).choices(_VOCABULARY, k=BLOCK)
        ]
        return known + random.Random(f"tail {number}").choices(_VOCABULARY, k=each.prompt_tokens - len(known))

    prompts = [prompt(*each) for each in enumerate(arrivals)]
    return load.replay(front, [(a.at, p, a.answer_tokens) for a, p in zip(arrivals, prompts, strict=True)])


def tokens_from(source: str, engines: Sequence[Server]) -> float:
    return sum(engine.metric("vllm:prompt_tokens_by_source_total", source=source) for engine in engines)


def figures(firsts: list[float], lasts: list[float], cached: float, travelled: float) -> dict[str, float]:
    return {
        "tokens found in prefill's caches": cached,
        "tokens that travelled": travelled,
        "first token, mean": statistics.fmean(firsts),
        **{f"first token, p{rank}": load.percentile(firsts, rank) for rank in (50, 90, 99)},
        "last token, mean": statistics.fmean(lasts),
    }


@contextlib.contextmanager
def router(prefills: Sequence[Server], decodes: Sequence[Server]) -> Iterator[Server]:
    port = servers.free_port()
    flags = [
        f"--{role}={each.url}" for role, some in (("prefill", prefills), ("decode", decodes)) for each in some
    ]
    flags += [] if prefills else ["--split=never"]
    with servers.server([*servers.KVBATON, "router", *flags, "--port", str(port)], port) as front:
        front.wait("/ready")
        time.sleep(1)  # it is ready with one pair, and polls the others meanwhile
        yield front


def engine(role: Role, cache_tokens: int, paced: bool = True) -> contextlib.AbstractContextManager[Server]:
    flags = (  # vLLM keeps one block back
        *("--block-size", str(BLOCK), "--max-num-batched-tokens", str(CHUNK), "--max-num-seqs", str(SEATS)),
        *("--num-gpu-blocks-override", str(cache_tokens // BLOCK + 1), *(_PACED if paced else ())),
    )
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    return servers.engine("ours", role, flags, PYTHONPATH=path)


def warm(prefills: Sequence[Server], decodes: Sequence[Server]) -> None:
    """An engine's first request is slow, and a pair's."""
    for each in (*prefills, *decodes):
        each.wait()
    for number, prefill in enumerate(prefills):
        with router([prefill], decodes) as front:
            load.arrive(front, [0] * 4, 2 * BLOCK + number, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", nargs="?", type=Path, help="Mooncake's or Azure's; else chats are generated")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--busy", type=float, default=0.65, help="prefill's share of the time in steps")
    parser.add_argument("--unpaced", action="store_true")
    args = parser.parse_args()
    longest = 2000 if args.unpaced else 8000
    arrivals = sampled(read(args.trace) if args.trace else policies.conversations(), args.requests, longest)
    with contextlib.ExitStack() as stack:
        prefills, decodes = (
            [stack.enter_context(engine(role, 4 * longest, paced=not args.unpaced)) for _ in range(2)]
            for role in ("prefill", "decode")
        )
        warm(prefills, decodes)
        with router(prefills[:1], decodes[:1]) as front:
            speeds = measured(front.url, None)
        show_speeds(speeds, as_json=False)
        assert speeds.prefill
        fleet = [speeds.prefill.profile] * 2, [speeds.decode.profile] * 2
        busy = simulate(Trace(arrivals, BLOCK), *fleet).busy
        stretch = (busy["prefill-0"] + busy["prefill-1"]) / 2 / args.busy / arrivals[-1].at
        arrivals = [Arrival(a.at * stretch, a.prompt_tokens, a.answer_tokens, a.blocks) for a in arrivals]
        with router(prefills, decodes) as front:
            sources = (("local_cache_hit", prefills), ("external_kv_transfer", decodes))
            before = [tokens_from(*source) for source in sources]
            timed = replay(front, arrivals)
            counts = [tokens_from(*source) - was for source, was in zip(sources, before, strict=True)]

    served = simulate(Trace(arrivals, BLOCK), *fleet).served
    real = figures([one.first for one in timed], [one.tokens[-1] - one.sent for one in timed], *counts)
    simulated = figures(
        *([one.first_token for one in served], [one.last_token for one in served]),
        *(sum(one.cached for one in served), sum(one.travelled for one in served)),
    )
    print(
        f"{len(arrivals)} requests of {sum(each.prompt_tokens for each in arrivals)} tokens in "
        f"{arrivals[-1].at:.0f} s; load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
    )
    print(f"{'':34}{'real':>10}{'simulated':>10}{'error':>8}")
    for name, figure in real.items():
        error = f"{simulated[name] / figure - 1:+.1%}" if figure else ""
        print(f"{name:34}{figure:10.6g}{simulated[name]:10.6g}{error:>8}")
    each = [abs(one.first_token / was.first - 1) for one, was in zip(served, timed, strict=True)]
    print(f"One request's first token is off by {statistics.median(each):.0%} at the median")


if __name__ == "__main__":
    main()
