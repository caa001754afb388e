"""What `kvbaton plan` does: get the speeds, plan each way to serve, and print the cheaper as a manifest."""

import asyncio
import gc
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from kvbaton.bench import workload
from kvbaton.capacity import speeds as stored
from kvbaton.capacity.costs import first_token, seconds, token_gap
from kvbaton.capacity.layout import Layout, Replica
from kvbaton.capacity.planning import Fleet, Planner, better, shown
from kvbaton.capacity.search import Counts
from kvbaton.capacity.sizing import Targets
from kvbaton.capacity.speeds import RoleSpeeds, Speeds
from kvbaton.capacity.trace import Trace
from kvbaton.cli import resizing
from kvbaton.cli.client import Client
from kvbaton.cli.measuring import Check, measure
from kvbaton.cli.report import complain, plain, progress, say_json, say_table, write
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import flag_value, has_flag, is_switched_off
from kvbaton.spec.manifest import parse_manifest

Way = Literal["always", "never"]  # as `router.split`

# A rate is replayed for so many times a request's life, so that the start on idle engines counts for little.
_LIVES, _FEWEST_LIVES = 20, 4
_FEWEST_REQUESTS, _MOST_REQUESTS = 4000, 50_000
_POOR_FIT = 0.3
_FEW_MISSES = 10  # with fewer allowed, chance decides between counts
_PREFIXES = "--enable-prefix-caching"
_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_NOT_PLANNED = "not planned"
_TITLES = {"always": "Split", "never": "Not split"}


@dataclass(frozen=True)
class Rate:
    requests: float  # a second
    prompt_tokens: int
    answer_tokens: int


def measured(url: str, key: str | None, check: Check = lambda *_: None) -> Speeds:
    async def run() -> Speeds:
        async with Client(url, key) as client:
            with progress(f"Timing {client.url}", None) as step:
                return await measure(client, step, check)

    return asyncio.run(run())


def show_speeds(speeds: Speeds, as_json: bool) -> None:
    if as_json:
        say_json(stored.stored(speeds))
    else:
        headers = ["ROLE", ">TP", ">PP", ">DP", ">SEATS", ">CACHE TOKENS", "PROMPTS", "TOKEN GAP"]
        say_table(headers, (_speeds_row(name, role) for name, role in speeds.roles.items()))
    for warning in _doubts(speeds):
        complain("warning", warning)


def plan(
    load: Trace | Rate,
    targets: Targets,
    speeds: Speeds,
    given: bytes | str,
    only: Way | None,
    as_json: bool,
) -> None:
    """`given` is the user's manifest, or the model of a new one."""
    manifest = resizing.as_measured(given, speeds) if isinstance(given, str) else given
    spec = parse_manifest(manifest)
    trace = _sample(load, targets) if isinstance(load, Rate) else load
    rate = load.requests if isinstance(load, Rate) else None
    found: dict[Way, Fleet | str] = {}
    context = min(_stated(spec, role, "--max-model-len", speeds.max_model_len) for role in spec.roles)
    too_long = 0
    gc.set_threshold(100_000)  # a replay makes millions of objects, and few are garbage in cycles
    for way, layout in _layouts(speeds, spec, manifest, only).items():
        if isinstance(layout, str):
            found[way] = f"{_NOT_PLANNED}, {layout}"
            continue
        caches = not is_switched_off(spec.args_of("prefill" if layout.prefill else "decode"), _PREFIXES)
        replayed = trace if caches else Trace([replace(each, blocks=()) for each in trace.arrivals])
        planner = Planner(replayed, layout, targets, context, rate, _watch)
        rival = found.get("always")
        found[way] = (
            planner.cheapest_within(rival.devices) if isinstance(rival, Fleet) else planner.cheapest()
        )
        too_long = max(too_long, planner.too_long)
    fleets = [each for each in found.values() if isinstance(each, Fleet)]
    best = better(fleets) if fleets else None
    if best and isinstance(given, str):
        manifest = resizing.as_measured(given, speeds, splits=bool(best.prefill))
    text = _manifest(manifest, spec, best) if best else None
    warnings = [*_doubts(speeds), *_differences(speeds, spec)]
    if best:
        warnings += _cautions(best, speeds, trace, targets, too_long)
        warnings += _against_autoscaling(best, spec, targets)
    if as_json:
        ways = {"split": _figures(found["always"]), "unsplit": _figures(found["never"])}
        choice = best and ("split" if best.prefill else "unsplit")
        say_json({"choice": choice, **ways, "warnings": warnings, "manifest": text})
    for warning in warnings:
        complain("warning", warning)
    if not (best and text):
        causes = ". ".join(f"{_TITLES[way]}: {cause}" for way, cause in found.items())
        raise KvbatonError(f"no count gives {_wish(targets)}. {causes}")
    if not as_json:
        for line in _explanation(found, best, load, targets):
            print(plain(line), file=sys.stderr, flush=True)
        write(text.encode())  # YAML is UTF-8, whatever the locale


def check_sizes(spec: Spec, file: Path, only: Way | None, role: Role, sizes: Sequence[int]) -> None:
    """`sizes` are the tensor-, pipeline- and data-parallel ones of the role's measured engines."""
    if (role, only) == ("prefill", "never"):
        return
    workers = spec.workers(role)
    stated = workers.tensor_parallel, workers.pipeline_parallel, workers.data_parallel
    for kind, theirs, ours in zip(("tensor", "pipeline", "data"), stated, sizes, strict=True):
        if theirs != ours:
            other = (
                "give --split never" if role not in spec.roles else "measure a deployment of this manifest"
            )
            raise KvbatonError(
                f"in {file}, {role}.{kind}Parallel comes to {theirs}, and the measured engines have {ours}: "
                f"set it to {ours}, or {other}"
            )


def _stated(spec: Spec, role: Role, flag: str, measured: int) -> int:
    """The manifest's own, in any of vLLM's spellings of a number, or else the one that was measured."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kKmM]?)", flag_value(spec.args_of(role), flag) or "")
    return max(1, int(float(match[1]) * _MULTIPLES[match[2]])) if match else measured


def sample_size(rate: Rate, targets: Targets) -> int:
    in_a_life = rate.requests * (targets.first_token + rate.answer_tokens * targets.token_gap)
    if _FEWEST_LIVES * in_a_life > _MOST_REQUESTS:
        raise KvbatonError(
            f"at this rate and these limits {in_a_life:,.0f} requests may be open at once, and "
            f"{_MOST_REQUESTS // _FEWEST_LIVES:,} is the most that is replayed: plan for a part of the "
            "rate, and multiply the counts"
        )
    return min(max(round(_LIVES * in_a_life), _FEWEST_REQUESTS), _MOST_REQUESTS)


def _sample(rate: Rate, targets: Targets) -> Trace:
    times = workload.poisson(sample_size(rate, targets), rate.requests)
    return workload.synthetic(times, rate.prompt_tokens, rate.answer_tokens)


def _layouts(speeds: Speeds, spec: Spec, manifest: bytes, only: Way | None) -> dict[Way, Layout | str]:
    """Or why a way is not planned."""

    def replica(name: Role, role: RoleSpeeds) -> Replica:
        seats = _stated(spec, name, "--max-num-seqs", role.seats)
        step_tokens = _stated(spec, name, "--max-num-batched-tokens", role.step_tokens)
        role = replace(role, seats=seats, step_tokens=step_tokens)
        return Replica(role.profile, role.data_parallel, spec.ranks(name))

    layouts: dict[Way, Layout | str] = {
        "always": "since the deployment that was measured has no prefill engine",
        "never": "since decode cannot compute a prompt and prefill has other parallel sizes. "
        "To compare, measure a deployment with router.split never",
    }
    if speeds.prefill:
        layouts["always"] = Layout(replica("prefill", speeds.prefill), replica("decode", speeds.decode))
    if whole := speeds.whole:
        layouts["never"] = Layout(None, replica("decode", whole))
    for way, layout in layouts.items():
        if only not in (None, way):
            layouts[way] = f"under --split {only}"
        elif isinstance(layout, Layout):
            try:
                resizing.resized(manifest, spec, int(way == "always"), 1)
            except KvbatonError as error:
                layouts[way] = f"since the manifest would be refused ({error})"
    return layouts


def _watch(counts: Counts, requests: int) -> AbstractContextManager[Callable[[], None]]:
    return progress(f"Replaying on {_counted(*counts[::-1])}", requests)


def _counted(decode: int, prefill: int = 0) -> str:
    return f"{prefill} prefill + {decode} decode" if prefill else f"{decode} decode"


def _manifest(manifest: bytes, spec: Spec, best: Fleet) -> str:
    try:
        return resizing.resized(manifest, spec, best.prefill, best.decode)
    except KvbatonError as error:
        counts = _counted(best.decode, best.prefill)
        raise KvbatonError(f"the plan is {counts}, but the manifest would be refused ({error})") from None


def _doubts(speeds: Speeds) -> Iterator[str]:
    if speeds.fit_error > _POOR_FIT:
        yield (
            f"the speeds are {speeds.fit_error:.0%} off one of the runs that they were fitted to: "
            "if the machines had other work, measure again"
        )


def _differences(speeds: Speeds, spec: Spec) -> Iterator[str]:
    if speeds.model not in (spec.model, spec.served_name):
        yield f"the speeds were measured with {speeds.model}, and hold only if {spec.model} is the same model"
    if speeds.accelerator not in (None, stated := spec.accelerator or "ascend"):
        yield f"the speeds were measured on {speeds.accelerator}, and the manifest is for {stated}"
    for name, role in speeds.roles.items():
        if has_flag(spec.args_of(name), flag := "--num-gpu-blocks-override"):
            yield f"{name} is planned with the measured cache of {role.cache_tokens:,} tokens, not {flag}"


def _cautions(best: Fleet, speeds: Speeds, trace: Trace, targets: Targets, too_long: int) -> Iterator[str]:
    if (misses := int(len(trace.arrivals) * (1 - targets.share) + 1e-9)) < _FEW_MISSES:
        yield (
            f"only {misses} of {len(trace.arrivals):,} may miss the limits, so chance has a part in these "
            "counts: give a longer trace or a lower --share"
        )
    if too_long:
        yield f"{too_long:,} of the requests do not fit an engine's context or cache, and count as misses"
    computes = speeds.prefill if best.prefill else speeds.whole
    assert computes
    beyond = sum(each.prompt_tokens > 2 * computes.longest_prompt for each in trace.arrivals) - too_long
    if beyond > 0.01 * len(trace.arrivals):
        yield (
            f"{beyond / len(trace.arrivals):.0%} of the prompts are over twice the longest that was timed, "
            f"{computes.longest_prompt:,} tokens, so their times are extrapolated"
        )
    if best.batch > 2 * speeds.decode.largest_batch:
        yield (
            f"decode would run {best.batch:.0f} answers at once and was timed with "
            f"{speeds.decode.largest_batch}, so its token gap is extrapolated"
        )


def _against_autoscaling(best: Fleet, spec: Spec, targets: Targets) -> Iterator[str]:
    if not (stated := spec.autoscaling):
        return
    if stated.prefill and not best.prefill:
        field = "autoscaling.prefill" if stated.decode else "autoscaling"
        yield f"{field} is left out, since there is no prefill engine to scale"
        if not stated.decode:
            return
    counts: dict[Role, int] = {"prefill": best.prefill, "decode": best.decode}
    for role, count in counts.items():
        if count and stated.bounds(role) and (kept := spec.within_range(role, count)) != count:
            bound = "maxReplicas" if kept < count else "minReplicas"
            yield f"autoscaling.{role}.{bound} is {kept}, and this load takes {count}"
    if (stated.max_devices or best.devices) < best.devices:
        yield f"autoscaling.maxDevices is {stated.max_devices}, and this load takes {best.devices}"
    for name, theirs, ours in (
        ("firstToken", stated.first_token_seconds, targets.first_token),
        ("tokenGap", stated.token_gap_seconds, targets.token_gap),
    ):
        if not math.isclose(theirs, ours):
            yield f"autoscaling.{name} stays at {shown(theirs)}, and the plan is for {shown(ours)}"


def _figures(found: Fleet | str) -> dict[str, object]:
    if isinstance(found, str):
        return {"meets": False, "reason": found}
    return {
        "meets": True,
        "prefill": found.prefill,
        "decode": found.decode,
        "devices": found.devices,
        "good_share": round(found.share, 4),
        "first_token_ms": round(found.first_token * 1e3, 1),
        "token_gap_ms": round(found.token_gap * 1e3, 1),
        "longest_gap_ms": round(found.longest_gap * 1e3, 1),
    }


def _wish(targets: Targets) -> str:
    return (
        f"{targets.share * 100:g}% of requests a first token within {shown(targets.first_token)} "
        f"and a token gap within {shown(targets.token_gap)}"
    )


def _explanation(
    found: dict[Way, Fleet | str], best: Fleet, load: Trace | Rate, targets: Targets
) -> Iterator[str]:
    if isinstance(load, Rate):
        yield f"Load: {load.requests:g} a second, of {load.prompt_tokens:,} + {load.answer_tokens:,} tokens."
    else:
        count = len(load.arrivals)
        yield f"Load: {count:,} request{'s' * (count > 1)} in {load.arrivals[-1].at:,.0f} s."
    yield f"Limits: give {_wish(targets)}."
    for way, fleet in found.items():
        if isinstance(fleet, str):
            yield f"{_TITLES[way]}: {fleet}."
            continue
        counts = _counted(fleet.decode, fleet.prefill)
        yield (
            f"{_TITLES[way]}: {counts} on {fleet.devices} device{'s' * (fleet.devices > 1)}. "
            f"In a replay, {fleet.share:.1%} met both. At p{targets.share * 100:g}: first token "
            f"{shown(fleet.first_token)}, token gap {shown(fleet.token_gap)}, "
            f"longest gap {shown(fleet.longest_gap)}."
        )
    if best.prefill:
        yield "The manifest splits."
    elif not (isinstance(split := found["always"], str) and split.startswith(_NOT_PLANNED)):
        yield "Not splitting is better, so the manifest has router.split never."
    else:
        yield "The manifest has router.split never."


def _speeds_row(name: Role, role: RoleSpeeds) -> list[str]:
    costs, tokens, batch = role.profile.costs, role.longest_prompt, role.largest_batch
    prompt = seconds(costs, first_token(tokens, role.step_tokens)) - costs.request
    alone, together = (shown(seconds(costs, token_gap(answers, 128))) for answers in (1, batch))
    return [
        *(name, *map(str, role.sizes), str(role.seats), f"{role.cache_tokens:,}"),
        f"{tokens:,} tokens in {shown(prompt)}" if tokens else "-",
        f"{alone} alone, {together} in a batch of {batch}" if batch else "-",
    ]
