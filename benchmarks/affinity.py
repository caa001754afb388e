"""Prefix hits and the time to the first token on two prefill engines and one decode, against `vllm-router`.

Text prompts draw on shared prefixes that fit the two prefill caches together, and neither alone. Every side
gets the same prompts at the same times, and starts with empty caches. Round robin shows what is at stake.
"""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks import load, servers
from benchmarks.servers import Server
from kvbaton.protocol.descriptor import Role

PREFIXES, PREFIX_TOKENS, OWN_TOKENS, ANSWER = 12, 256, 24, 2
WORDS = ("the", "runner", "takes", "one", "long", "turn", "and", "passes", "it", "on", "to", "next", "team")
_COMMON = ("--block-size", "128", "--max-model-len", "512", "--max-num-seqs", "32")
# Prefill's cache holds 8 prefixes, and a few blocks for the requests that run.
_ARGS = {"prefill": (*_COMMON, "--num-gpu-blocks-override", "20"), "decode": _COMMON}
_DEV = {"VLLM_SERVER_DEV_MODE": "1"}  # for /reset_prefix_cache
_ROLES: tuple[Role, ...] = ("prefill", "prefill", "decode")


@dataclass(frozen=True)
class Result:
    hits: float  # of the prompt tokens that prefill was given
    firsts: list[float]

    def figures(self) -> tuple[float, ...]:
        firsts = self.firsts
        return self.hits, statistics.mean(firsts), statistics.median(firsts), load.percentile(firsts, 90)


def workload(requests: int, rate: float) -> tuple[list[float], list[str]]:
    """Poisson arrivals, and their prompts. Each word is one token."""
    rng = random.Random(0)

    def text(tokens: int) -> str:
        return "".join(f" {word}" for word in rng.choices(WORDS, k=tokens))

    prefixes, offsets = [text(PREFIX_TOKENS) for _ in range(PREFIXES)], [0.0]
    while len(offsets) < requests:
        offsets.append(offsets[-1] + rng.expovariate(rate))
    return offsets, [rng.choice(prefixes) + text(OWN_TOKENS) for _ in offsets]


@contextlib.contextmanager
def engines(kind: servers.Kind) -> Iterator[tuple[list[Server], list[str]]]:
    """Also each one's port for the stock connector's directory."""
    ports = [str(servers.free_port()) for _ in _ROLES]
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(
                servers.engine(kind, role, _ARGS[role], **_DEV, VLLM_MOONCAKE_BOOTSTRAP_PORT=port)
            )
            for role, port in zip(_ROLES, ports, strict=True)
        ]
        for engine in started:
            engine.wait()
            load.arrive(engine, [0], 64, 2)  # an engine's first request is slow
        yield started, ports


def measure(front: Server, fleet: Sequence[Server], offsets: list[float], prompts: list[str]) -> Result:
    def counts() -> list[float]:
        name = "vllm:prompt_tokens_by_source_total"
        sources = ("local_cache_hit", "local_compute")
        return [sum(each.metric(name, source=source) for each in fleet[:2]) for source in sources]

    load.arrive(front, [0] * 4, 64, 2)  # so is a pair's
    time.sleep(1)
    for engine in fleet:
        engine.post("/reset_prefix_cache").close()
    before = counts()
    timed = load.send(front, offsets, prompts, ANSWER)
    hit, computed = (now - then for now, then in zip(counts(), before, strict=True))
    if round((hit + computed) / (PREFIX_TOKENS + OWN_TOKENS)) != len(prompts):
        raise SystemExit(f"prefill had {hit + computed:.0f} tokens, so not every request went there once")
    return Result(hit / (hit + computed), [each.first for each in timed])


def sides(offsets: list[float], prompts: list[str]) -> Iterator[tuple[str, Result]]:
    with engines("ours") as (fleet, _):
        port = servers.free_port()
        workers = [item for role, each in zip(_ROLES, fleet, strict=True) for item in (f"--{role}", each.url)]
        with servers.server([*servers.KVBATON, "router", *workers, "--port", str(port)], port) as front:
            front.wait("/ready")
            yield "kvbaton", measure(front, fleet, offsets, prompts)
    with engines("stock") as (fleet, ports):
        workers = ["--prefill", fleet[0].url, ports[0], "--prefill", fleet[1].url, ports[1]]
        workers += ["--decode", fleet[2].url, "--vllm-pd-disaggregation", "--kv-connector", "mooncake"]
        for policy in ("cache_aware", "round_robin"):
            with servers.vllm_router(*workers, "--policy", policy) as front:
                front.wait()
                yield policy, measure(front, fleet, offsets, prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--rate", type=float, default=1.0, help="requests a second")
    options = parser.parse_args()
    offsets, prompts = workload(options.requests, options.rate)
    drawn = len({tuple(prompt.split()[:PREFIX_TOKENS]) for prompt in prompts})
    best = (1 - drawn / len(prompts)) * PREFIX_TOKENS / (PREFIX_TOKENS + OWN_TOKENS)
    print(f"One cache that never evicts would hit {best:.3f}.")
    print(f"{'':12} {'hits':>7} {'first token: mean':>18} {'median':>7} {'p90':>7}   ours against it")
    ours = None
    for name, result in sides(offsets, prompts):
        hits, mean, median, p90 = figures = result.figures()
        ours = ours or figures
        ratios = " ".join(f"{a / b:.2f}" for a, b in zip(ours, figures, strict=True))
        print(f"{name:12} {hits:7.3f} {mean:16.2f} s {median:7.2f} {p90:7.2f}   {ratios}", flush=True)


if __name__ == "__main__":
    main()
