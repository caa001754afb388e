"""What an engine's metrics say: whether it has work, and whether that work moves. No socket or clock."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from kvbaton.protocol.descriptor import Role

_OPEN, _UNFINISHED, _TRANSFERS = (
    "kvbaton_requests_open",
    "kvbaton_requests_unfinished",
    "kvbaton_transfers_open",
)
_RUNNING, _WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
_USAGE = "vllm:kv_cache_usage_perc"
# vLLM counts a prompt's tokens only when it has them all, but its cache fills with every chunk.
_MOVING = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", _USAGE)
# Under the engine's own connector, which counts nothing for us, vLLM's gauges stand in for `_TRANSFERS`.
_UPSTREAM, _DEFERRED = "kvbaton_upstream_connector", "vllm:num_requests_waiting_by_reason"
_WANTED = (_OPEN, _UNFINISHED, _TRANSFERS, _RUNNING, _WAITING, *_MOVING, _UPSTREAM, _DEFERRED)

_SILENT = "its engine did not answer"
# No step, however long, keeps an engine from answering, since threads of its own do that. So silence
# needs only a tenth of the patience that a step does, though never less than this.
_SILENT_SECONDS = 60


@dataclass(frozen=True)
class Rank:
    """One data-parallel rank, as of its last step."""

    running: int
    marks: tuple[float, ...]  # they change with every step that does work


@dataclass(frozen=True)
class Activity:
    requests: int  # anywhere between the server's socket and the ranks
    unfinished: int  # sequences in the engine, whether or not a step has seen them yet
    transfers: int
    ranks: Mapping[str, Rank]  # empty under vLLM's --disable-log-stats

    @property
    def idle(self) -> bool:
        return not self.requests and not self.transfers


def activity_of(metrics: str) -> Activity | None:
    """None if the server answered but its engine did not."""
    totals: dict[str, float] = defaultdict(float)
    ranks: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    # Nearly all of the text is histograms, which are slow to parse.
    lines = [line for line in metrics.split("\n") if line.partition("{")[0] in _WANTED]
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name == _DEFERRED and sample.labels["reason"] != "deferred":
                continue
            totals[sample.name] += sample.value
            if sample.name.startswith("vllm:"):
                ranks[sample.labels.get("engine", "0")][sample.name] += sample.value
    if _UPSTREAM in totals:
        # Decode's wait for their blocks. Blocks in use where nothing runs are held for one or more.
        held = (max(own[_DEFERRED], own[_USAGE] > 0 and not own[_RUNNING]) for own in ranks.values())
        totals[_TRANSFERS] = sum(held)
    if _TRANSFERS not in totals:
        return None
    return Activity(
        requests=int(max(totals[_OPEN], totals[_UNFINISHED], totals[_RUNNING] + totals[_WAITING])),
        unfinished=int(totals[_UNFINISHED]),
        transfers=int(totals[_TRANSFERS]),
        ranks={name: Rank(int(own[_RUNNING]), tuple(own[m] for m in _MOVING)) for name, own in ranks.items()},
    )


class Progress:
    """Finds an engine that is alive but of no use for `limit` seconds on end, or silent for fewer."""

    def __init__(self, role: Role, limit: float) -> None:
        self._role = role
        self._limit = limit
        self._silent_limit = min(limit, max(_SILENT_SECONDS, limit / 10))
        self._last: Mapping[str, Rank] = {}
        self._seconds: dict[str, float] = {}  # for which each symptom has lasted

    def fault(self, activity: Activity | None, elapsed: float) -> str | None:
        """Take in one reading, made `elapsed` seconds after the last."""
        symptoms = self._symptoms(activity) if activity else [_SILENT]
        limit = self._limit if activity else self._silent_limit
        self._last = activity.ranks if activity else self._last
        self._seconds = {symptom: self._seconds.get(symptom, 0) + elapsed for symptom in symptoms}
        worst = next((symptom for symptom in symptoms if self._seconds[symptom] >= limit), None)
        return worst and f"{worst} for {limit:g} s"

    def _symptoms(self, activity: Activity) -> list[str]:
        still = [
            name
            for name, rank in activity.ranks.items()
            if name in self._last and rank.marks == self._last[name].marks
        ]
        # On decode an open hand-over is a request that waits for prefill, which is no fault of this engine.
        own = activity.unfinished - (activity.transfers if self._role == "decode" else 0)
        stuck = [name for name in still if activity.ranks[name].running]
        if still and len(still) == len(activity.ranks) and (stuck or own > 0):
            return ["it had requests to run but made no progress"]
        return [f"data-parallel rank {name} had requests running but made no progress" for name in stuck]
