"""What `verify` probes, and what it makes of the results. All of it is pure."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import msgspec

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Compatibility, difference, peer_of
from kvbaton.protocol.probe import Candidate, Candidates, ProbeResult

# Decode looks at a read every millisecond, so a quicker transfer only sets a floor to its link's speed.
TELLING_SECONDS = 0.05
_NAMED = 3  # in one sentence

Pair = tuple[str | None, str]  # the workers' ids, with no prefill for a decode worker by itself


class Row(msgspec.Struct, frozen=True):
    """A pair, or with one id, a worker that is in none."""

    prefill: str | None
    decode: str | None
    verdict: Literal["pass", "fail", "skip"]
    reason: str | None = None
    transport: str | None = None
    codec: str | None = None
    bytes_per_second: float | None = None
    at_least: bool = False  # the link may be faster than that
    prefill_bytes_per_second: float | None = None
    codec_error: float | None = None
    logprob_gap: float | None = None
    auto_codec: str | None = None

    @property
    def name(self) -> str:
        return " -> ".join(filter(None, (self.prefill, self.decode)))

    @property
    def headroom(self) -> float | None:
        """How many times over the link could carry what prefill makes."""
        link, made = self.bytes_per_second, self.prefill_bytes_per_second
        return link / made if link and made else None

    @property
    def is_slow(self) -> bool:
        return not self.at_least and (self.headroom or 1) < 1


class Report(msgspec.Struct, frozen=True):
    verdict: Literal["pass", "fail"]
    reason: str | None
    pairs: list[Row]
    warnings: list[str]
    notes: list[str]


def choose(fleet: Candidates, only: Collection[str] = ()) -> tuple[list[Pair], list[Row]]:
    """The pairs to probe, and a row for each worker that can be in none."""
    workers = [each for each in fleet.workers if fleet.splits or each.role == "decode"]
    ids = [each.id for each in workers]
    if unknown := [name for name in only if name not in ids]:
        raise KvbatonError(f"the router uses no worker {unknown[0]!r}: it has {_some(ids) or 'none'}")
    up = [each for each in workers if not each.problem and each.state != "draining"]
    prefills, decodes = ([each for each in up if each.role == role] for role in ("prefill", "decode"))
    pairs: list[Pair]
    if fleet.splits:
        pairs = [(p.id, d.id) for p in prefills for d in decodes if p.compatibility == d.compatibility]
    else:
        pairs = [(None, each.id) for each in decodes]
    paired = {name for pair in pairs for name in pair}
    left = [
        _unpaired(each, workers) for each in workers if each.id not in paired and each.id in (only or ids)
    ]
    return [pair for pair in pairs if not only or any(name in only for name in pair)], left


def _unpaired(worker: Candidate, workers: Sequence[Candidate]) -> Row:
    prefill, decode = (worker.id, None) if worker.role == "prefill" else (None, worker.id)
    if worker.state == "draining":
        return Row(prefill, decode, "skip", "it is draining")
    if worker.problem:
        return Row(prefill, decode, "fail", f"it is {worker.state}: it {worker.problem}")
    role = peer_of(worker.role)
    peers = [each for each in workers if each.role == role]
    kin = [each for each in peers if each.compatibility == worker.compatibility]
    if kin and all(each.state == "draining" for each in kin):  # as the old revision's are, late in a rollout
        return Row(prefill, decode, "skip", f"every {role} worker that it pairs with is draining")
    differences = [_difference(worker, each) for each in peers if each.compatibility and each not in kin]
    if kin or not differences:
        return Row(prefill, decode, "fail", f"no {role} worker that it pairs with is up")
    return Row(prefill, decode, "fail", f"it pairs with no {role} worker: {min(differences)[1]}")


def _difference(worker: Candidate, peer: Candidate) -> tuple[int, str]:
    """The number of fields that differ comes first, since the closest peer says most."""
    ours, theirs = worker.compatibility, peer.compatibility
    assert ours
    assert theirs
    count = sum(getattr(ours, name) != getattr(theirs, name) for name in Compatibility.__struct_fields__)
    found = difference(ours, theirs) if worker.role == "prefill" else difference(theirs, ours)
    return count, f"against {peer.id}, {found}"


def row_of(result: ProbeResult) -> Row:
    timing = result.timing or None
    return Row(
        result.prefill or None,
        result.decode,
        result.verdict,
        result.reason,
        # vLLM's own connector does not tell what Mooncake chose.
        {"auto": "unknown", "none": None}.get(result.transport, result.transport),
        result.codec if result.prefill else None,
        result.bytes_per_second,
        bool(result.bytes_per_second) and not (timing and timing.wire_seconds >= TELLING_SECONDS),
        timing.prefill_bytes_per_second if timing else None,
        result.codec_error,
        result.logprob_gap,
        timing.auto_codec if timing else None,
    )


def conclude(
    rows: Iterable[Row], before: Candidates, after: Candidates, cut_short: str | None = None
) -> Report:
    """`before` and `after` are the fleet on either side of the probes. `cut_short` ended them early."""
    staying = {each.id for each in after.workers if each.state != "draining"}
    rows = [_excused(row, staying) for row in rows]
    failed = [row for row in rows if row.verdict == "fail"]
    passed = [row for row in rows if row.verdict == "pass"]
    reason = None
    if failed:
        more = f" (and {len(failed) - 1} more)" if len(failed) > 1 else ""
        reason = f"{failed[0].name} failed{more}: {failed[0].reason}"
    if cut_short:
        reason = f"{reason}; then {cut_short}" if reason else cut_short
    elif not failed and not passed:
        reason = "there is nothing to probe: " + (
            f"{rows[0].name}: {rows[0].reason}" if rows else "no workers"
        )
    warnings, notes = list(_warnings(rows, after)), list(_notes(passed, before, after))
    return Report("fail" if reason else "pass", reason, rows, warnings, notes)


def _excused(row: Row, staying: Collection[str]) -> Row:
    """A rollout or a scale-down may take a worker away in the middle of its probe."""
    gone = [name for name in (row.prefill, row.decode) if name and name not in staying]
    if row.verdict == "fail" and gone:
        return Row(row.prefill, row.decode, "skip", f"{gone[0]} was told to stop meanwhile")
    return row


def _warnings(rows: Sequence[Row], fleet: Candidates) -> Iterable[str]:
    probed = {name for row in rows if row.transport for name in (row.prefill, row.decode)}
    if names := [each.id for each in fleet.workers if each.fell_back and each.id in probed]:
        yield (
            f"Mooncake found no RDMA device and fell back to TCP on {_some(names)}: give each worker access "
            "to one, or set kvTransfer.transport to tcp if that is meant"
        )
    if slow := [row for row in rows if row.is_slow]:
        worst = min(slow, key=lambda row: row.headroom or 0)
        more = f" (and {len(slow) - 1} more)" if len(slow) > 1 else ""
        link, made = rate(worst.bytes_per_second), rate(worst.prefill_bytes_per_second)
        cure = "get a faster link"
        if worst.codec == "none":
            cure += ", or try kvTransfer.codec c8"
        elif fleet.split == "always":
            cure += ", or try router.split auto"
        yield (
            f"the link {worst.name} is too slow for the model{more}: it carries {link} and prefill makes "
            f"{made} as {worst.codec}, so first tokens wait for the wire; {cure}"
        )
    serving: dict[tuple[str, str], list[str]] = {}
    for each in fleet.workers:
        if each.state == "ready" and each.compatibility and (fleet.splits or each.role == "decode"):
            serving.setdefault((each.compatibility.model, each.compatibility.weights), []).append(each.id)
    for (model, weights), ids in serving.items():
        if others := [found for (name, held), found in serving.items() if name == model and held != weights]:
            yield (
                f"two sets of weights serve as {model}, one on {_some(ids)} and one on {_some(others[0])}: "
                "outside a rollout, give every worker the same"
            )
            break
    passed = {name for row in rows if row.verdict == "pass" for name in (row.prefill, row.decode)}
    held = [each for each in fleet.workers if each.id in passed and each.state not in ("ready", "draining")]
    if held:
        yield f"passed, but out of rotation: {_some([f'{each.id} ({each.state})' for each in held])}"


def _notes(passed: Sequence[Row], before: Candidates, after: Candidates) -> Iterable[str]:
    if not before.splits:
        yield "this router never splits, so there is no hand-over: each decode worker made a token by itself"
    elif any(row.bytes_per_second is None for row in passed):
        yield "the upstream connector keeps no receipts, so it has no figures for bandwidth or codec error"
    timed = [row for row in passed if row.auto_codec]
    if not timed and any(row.bytes_per_second for row in passed):
        yield "no link was timed, so the rates are only floors, and a slow link gets no warning"
    free = [row for row in timed if row.auto_codec in ("fast_link", "no_saving") and row.codec == "c8"]
    if free:
        fast = all(row.auto_codec == "fast_link" for row in free)
        why = "the link far outruns prefill" if fast else "c8 leaves nearly all of this cache's bytes"
        share = "" if len(free) == len(timed) else f" on {len(free)} of {len(timed)} pairs"
        if len(before.codecs) > 1:
            yield f"{why}{share}, so `codec: auto` will choose none there"
        else:
            cure = "; `codec: auto` chooses for each pair" if share else ""
            yield f"{why}{share}, so `codec: none` would cost nothing, and is lossless{cure}"
    if timed and any(each.inflight for each in (*before.workers, *after.workers)):
        yield "the fleet was serving requests, which make both links and prefill look slower than they are"


def rate(bytes_per_second: float | None) -> str:
    if bytes_per_second is None:
        return "-"
    scale, unit = next(
        (each for each in ((1e9, "GB"), (1e6, "MB")) if bytes_per_second >= each[0]), (1e3, "kB")
    )
    value = bytes_per_second / scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}/s"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
