"""A plan against reality: measure one real pair, plan for a rate, and run that rate on the planned fleets.

    python -m benchmarks.planning [--request-rate 1.7] [--requests 200]

It runs the plan that splits, that plan with one prefill engine fewer, and the plan that does not split. The
engines are those of `fidelity.py`: real schedulers, caches and hand-overs around a tiny model, which wait out
each step so that several fit on a few cores.

planned: what `kvbaton plan` said, of a long sample of the rate.
replayed: the simulator on the very arrivals that were sent, which leaves out the luck of a short run.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import fidelity, servers
from benchmarks.servers import Server
from kvbaton.bench import workload
from kvbaton.bench.generator import Generator
from kvbaton.bench.outcome import Outcome
from kvbaton.bench.summary import percentile
from kvbaton.capacity import speeds as stored
from kvbaton.capacity.simulator import simulate
from kvbaton.capacity.speeds import Speeds
from kvbaton.capacity.trace import Trace
from kvbaton.cli.bench import meet
from kvbaton.cli.client import Client
from kvbaton.protocol.descriptor import Role

CACHE_TOKENS, MOST_RANKS = 64_000, 6


def plan(*words: object) -> Any:
    done = subprocess.run([*servers.KVBATON, "plan", "--json", *map(str, words)], stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(done.returncode)
    return json.loads(done.stdout)


async def offer(front: Server, load: Trace) -> list[Outcome]:
    async with Client(front.url) as client:
        dialect = (await meet(client, None, timeout=600)).dialect
        return await Generator(client.session, client.url + dialect.path).run(dialect.requests(load))


def row(name: str, share: float, first_ms: float, gap_ms: float, longest_ms: float) -> None:
    print(f"{name:16}{share:10.1%}{first_ms:16.0f}{gap_ms:14.1f}{longest_ms:18.0f}", flush=True)


def compare(
    args: argparse.Namespace, speeds: Speeds, prefills: Sequence[Server], decodes: Sequence[Server]
) -> None:
    def report(source: str, times: Sequence[tuple[float, float, float]]) -> None:
        good = sum(first <= args.first_token and gap <= args.token_gap for first, gap, _ in times)
        tails = (percentile(each, 95) * 1e3 for each in zip(*times, strict=True))
        row(f"{len(prefills)}+{len(decodes)} {source}", good / args.requests, *tails)

    assert speeds.prefill
    offsets = workload.poisson(args.requests, args.request_rate)
    load = workload.synthetic(offsets, args.input_len, args.output_len)
    ranks = [speeds.prefill.profile] * len(prefills), [speeds.decode.profile] * len(decodes)
    served = simulate(Trace(load.arrivals, fidelity.BLOCK), *ranks).served
    report("replayed", [(each.first_token, each.token_gap, each.longest_gap) for each in served])
    with fidelity.router(prefills, decodes) as front:
        done = [each for each in uvloop.run(offer(front, load)) if each.state == "completed"]
    report("real", [(each.first, each.per_token or 0, max(each.gaps, default=0)) for each in done])
    print(f"{len(done)} of {args.requests} completed; load average {os.getloadavg()[0]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--request-rate", type=float, default=1.7)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--input-len", type=int, default=2000)
    parser.add_argument("--output-len", type=int, default=48)
    parser.add_argument("--first-token", type=float, default=2, help="seconds")
    parser.add_argument("--token-gap", type=float, default=0.12, help="seconds")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        engines: dict[Role, list[Server]] = {"prefill": [], "decode": []}

        def fleet(prefill: int, decode: int) -> tuple[list[Server], list[Server]]:
            for role, count in zip(engines, (prefill, decode), strict=True):
                while len(engines[role]) < count:
                    engines[role].append(stack.enter_context(fidelity.engine(role, CACHE_TOKENS)))
            fidelity.warm(*engines.values())
            return engines["prefill"], engines["decode"]

        file = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "speeds.json"
        with fidelity.router(*fleet(1, 1)) as front:
            print(json.dumps(plan("--measure", front.url, "--save", file)), flush=True)
        wish = (
            *("--speeds", file, "--request-rate", args.request_rate),
            *("--input-len", args.input_len, "--output-len", args.output_len),
            *("--first-token", f"{args.first_token}s", "--token-gap", f"{args.token_gap}s"),
        )
        split, unsplit = plan(*wish, "--split=always")["split"], plan(*wish, "--split=never")["unsplit"]
        most = split["prefill"], max(split["decode"], unsplit["decode"])
        if sum(most) > MOST_RANKS:
            raise SystemExit(f"The plans take {most[0]}+{most[1]} engines, too many: lower --request-rate")
        prefills, decodes = fleet(*most)
        print(f"{'':16}{'in limits':>10}{'p95 first, ms':>16}{'p95 gap, ms':>14}{'p95 longest, ms':>18}")
        for planned in (split, unsplit):
            figures = ("good_share", "first_token_ms", "token_gap_ms", "longest_gap_ms")
            row("{prefill}+{decode} planned".format(**planned), *(planned[name] for name in figures))
            compare(args, stored.read(file), prefills[: planned["prefill"]], decodes[: planned["decode"]])
        if split["prefill"] > 1:
            compare(args, stored.read(file), prefills[:-1], decodes[: split["decode"]])


if __name__ == "__main__":
    main()
