"""Times an idle deployment through its router: lone prompts on each role, and batches of answers."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median
from typing import Any

import msgspec

from kvbaton.bench.generator import Generator, Request
from kvbaton.bench.outcome import Outcome
from kvbaton.capacity import timings
from kvbaton.capacity.speeds import Speeds
from kvbaton.capacity.timings import Batch, Lone
from kvbaton.cli.bench import meet
from kvbaton.cli.client import Client, RefusedError
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import HEADROOM_TOKENS, Role
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.stats import SHARED_SECONDS, EngineStats, FleetStats, WorkerRow

ROUNDS = 3
# A ladder of prompts or batches ends at its top, or at the first rung that is this slow.
_SHORTEST, _LONGEST, _SLOW_PROMPT_SECONDS = 32, 32_768, 2.0
_FILL_SECONDS = 20.0  # to compute one batch's prompts
_MOST_STREAMS = 256  # beyond which it is the router and this process that would be timed
_SETTLING_EVENTS, _TIMED_EVENTS = 3, 16
_PATIENCE_SECONDS = 600
_VOCABULARY = range(20, 250)  # ids that every model has
# The router runs such a request whole, and it costs the engine nothing more.
_WHOLE = {"truncate_prompt_tokens": -1}

# Sees each role's tensor-, pipeline- and data-parallel sizes before anything is timed, and may raise.
Check = Callable[[Role, Sequence[int]], None]


async def measure(client: Client, on_run: Callable[[], None], check: Check) -> Speeds:
    """The client is open. `on_run` is called after each timed run."""
    workers = _ready(await _fleet(client))
    for role, rows in workers.items():
        for row in rows[:1]:
            check(role, (row.tensor_parallel or 1, _stats(row).pipeline_parallel, _stats(row).ranks))
    server = await meet(client, None, timeout=_PATIENCE_SECONDS)
    if not server.context:
        raise KvbatonError(
            f"{client.url}/v1/models gives no max_model_len: check that it is a kvbaton router"
        )
    return await _Measurement(client, server.dialect.model, server.context, workers, on_run).run()


async def _fleet(client: Client) -> FleetStats:
    try:
        return await client.get("/fleet?stats=true", FleetStats)
    except RefusedError as error:
        if error.status != 404:
            raise
        raise KvbatonError(
            f"{client.url} has no /fleet: give --measure the URL of a kvbaton router"
        ) from None


def _ready(fleet: FleetStats) -> dict[Role, list[WorkerRow]]:
    workers: dict[Role, list[WorkerRow]] = {"prefill": [], "decode": []}
    for worker in fleet.workers:
        if worker.state != "ready":
            raise KvbatonError(f"{worker.id} is {worker.state}: measure when every worker is ready")
        if not (worker.stats and worker.stats.step_tokens and worker.stats.cache_tokens):
            raise KvbatonError(
                f"{worker.id} reports no figures: upgrade it and its router, or remove --disable-log-stats"
            )
        if worker.inflight or worker.stats.running:
            raise KvbatonError(
                f"{worker.id} is serving requests, which would spoil the timing and be slowed by it: "
                "measure an idle deployment. One replica of each role is enough"
            )
        workers[worker.role].append(worker)
    if not workers["decode"]:
        raise KvbatonError("the router has no decode worker: measure when the deployment is ready")
    for role, rows in workers.items():
        if len({(row.revision, row.tensor_parallel, _stats(row).ranks) for row in rows}) > 1:
            raise KvbatonError(f"the {role} workers are not all alike: measure after any rollout has ended")
    return workers


def _stats(worker: WorkerRow) -> EngineStats:
    assert worker.stats
    return worker.stats


class _Measurement:
    def __init__(
        self,
        client: Client,
        model: str,
        context: int,
        workers: dict[Role, list[WorkerRow]],
        on_run: Callable[[], None],
    ) -> None:
        self._client, self._model, self._workers, self._on_run = client, model, workers, on_run
        self._max_model_len, self._decode = context, _stats(workers["decode"][0])
        caches = (_stats(row).cache_tokens // _stats(row).ranks for rows in workers.values() for row in rows)
        self._context = min(context, *(tokens * 3 // 4 for tokens in caches))
        self._ranks = {role: sum(_stats(row).ranks for row in rows) for role, rows in workers.items()}
        self._splits = bool(workers["prefill"])

    async def run(self) -> Speeds:
        shortest = min(_SHORTEST, self._context // 4)
        for _ in range(2 * max(self._ranks.values())):  # a rank's first request is slow, and a pair's
            await self._lone(shortest)
        runs_whole, link = await self._runs_whole(shortest), await self._link() if self._splits else 0
        split: list[Lone] = []
        whole: list[Lone] = []
        await asyncio.sleep(SHARED_SECONDS * self._splits)  # until the router's figures have all of that
        for tokens in _ladder(shortest, min(_LONGEST, self._context - 1), 4):
            if self._splits:
                split.append(await self._handed_over(tokens))
            if runs_whole:
                whole.append(
                    Lone(tokens, median([(await self._lone(tokens, _WHOLE)).first for _ in range(ROUNDS)]))
                )
            self._on_run()
            if (split or whole)[-1].first_token > _SLOW_PROMPT_SECONDS and len(split or whole) > 2:
                break
        batches = await self._batches(split or whole)
        return self._speeds(split, whole, batches, link)

    def _speeds(self, split: list[Lone], whole: list[Lone], batches: list[Batch], link: float) -> Speeds:
        def of(role: Role, fitted: timings.Fitted, prompts: list[Lone], answers: int) -> dict[str, Any]:
            stats = _stats(worker := self._workers[role][0])
            return {
                "tensor_parallel": worker.tensor_parallel or 1,
                "pipeline_parallel": stats.pipeline_parallel,
                "data_parallel": stats.ranks,
                "seats": stats.seats // stats.ranks,
                "cache_tokens": stats.cache_tokens // stats.ranks,
                "step_tokens": stats.step_tokens,
                "longest_prompt": prompts[-1].tokens if prompts else 0,
                "largest_batch": answers,
                "seconds": {name: float(f"{price:.4g}") for name, price in fitted.costs._asdict().items()},
            }

        decode = timings.decode(whole, batches, self._decode.step_tokens)
        fields = {"model": self._model, "accelerator": self._decode.accelerator or None, "prefill": None}
        worst = decode.error
        roles = {"decode": of("decode", decode, whole, max(each.answers for each in batches))}
        if split:
            chunk = _stats(self._workers["prefill"][0]).step_tokens
            prefill = timings.prefill(split, chunk, decode.costs, link)
            roles["prefill"], worst = of("prefill", prefill, split, 0), max(decode.error, prefill.error)
        found = {**fields, **roles, "max_model_len": self._max_model_len, "fit_error": round(worst, 3)}
        try:
            return msgspec.convert(found, Speeds)
        except msgspec.ValidationError as error:
            raise KvbatonError(f"{self._client.url} reports figures that cannot be right ({error})") from None

    async def _runs_whole(self, tokens: int) -> bool:
        """Where decode cannot compute a prompt, prefill gets the request, or it is refused."""
        if not self._splits:
            return True
        (outcome,) = await self._generator().run([self._request(tokens, 1, _WHOLE)])
        decodes = [worker.id for worker in self._workers["decode"]]
        return outcome.state == "completed" and outcome.headers.get("X-Kvbaton-Worker") in decodes

    async def _link(self) -> float:
        """A token's seconds on the wire, or 0 under a connector that does not time it."""
        pair, found = {role: rows[0].id for role, rows in self._workers.items()}, []
        for _ in range(ROUNDS):
            probe = await self._client.post("/probe", pair, ProbeResult, seconds=_PATIENCE_SECONDS)
            if probe.verdict != "pass":
                raise KvbatonError(f"a hand-over failed ({probe.reason}): see `kvbaton verify`")
            if probe.wire_bytes and probe.bytes_per_second:
                found.append(probe.wire_bytes / probe.bytes_per_second / probe.tokens)
        return min(found, default=0)

    async def _handed_over(self, tokens: int) -> Lone:
        """The first of a length is not timed, since an engine may compile kernels for it."""
        marks, firsts = [await self._computed(0)], []
        for rounds in (1, ROUNDS):
            outcomes = [await self._lone(tokens) for _ in range(rounds)]
            if whole := [each for each in outcomes if each.headers.get("X-Kvbaton-Route") != "split"]:
                raise KvbatonError(
                    f"a request was not split ({whole[0].headers.get('X-Kvbaton-Reason')}), so prefill "
                    "cannot be timed: measure with router.split always, once `kvbaton verify` passes"
                )
            firsts = [each.first for each in outcomes]
            # Some connectors leave a prompt's last token to decode.
            marks.append(await self._computed(marks[-1][0] + rounds * (tokens - 1)))
        computed, busy = (now - before for before, now in zip(*marks[-2:], strict=True))
        if computed > ROUNDS * tokens or busy <= 0:
            raise KvbatonError("prefill has served others, or restarted: measure an idle deployment")
        return Lone(tokens, median(firsts), busy / ROUNDS)

    async def _computed(self, least: float) -> tuple[float, float]:
        """Prefill's prompt tokens and seconds in steps. The router gives one answer for a while."""
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            rows = [row.stats for row in (await _fleet(self._client)).workers if row.role == "prefill"]
            tokens = sum(stats.computed_tokens for stats in rows if stats)
            if all(rows) and tokens >= least:
                return tokens, sum(stats.busy_seconds for stats in rows if stats)
            await asyncio.sleep(SHARED_SECONDS / 10)
        raise KvbatonError("prefill does not report the prompts that it computed: see `kvbaton top`")

    async def _batches(self, prompts: Sequence[Lone]) -> list[Batch]:
        """More and more short answers, and then as many long ones as there is room and time for."""
        ranks, computers = self._ranks["decode"], self._ranks["prefill"] or self._ranks["decode"]

        def most(lone: Lone) -> int:
            room = self._decode.cache_tokens // self._decode.ranks * 0.8 / (lone.tokens + HEADROOM_TOKENS)
            in_time = _FILL_SECONDS * computers / (lone.computing or lone.first_token) / ranks
            return max(
                1, int(min(self._decode.seats // self._decode.ranks, room, in_time, _MOST_STREAMS / ranks))
            )

        long = [each for each in prompts if each.tokens <= self._context * 3 // 4][-1]
        wanted = [(answers, prompts[0].tokens) for answers in _ladder(1, most(prompts[0]), 3)]
        found = []
        for answers, tokens in (*wanted, (max(1, most(long) // 4), long.tokens), (most(long), long.tokens)):
            if batch := await self._batch(answers, tokens):
                found.append(batch)
            self._on_run()
        if not found:
            raise KvbatonError("every answer ended before it could be timed: raise --max-model-len")
        return found

    async def _batch(self, answers: int, tokens: int) -> Batch | None:
        """On each rank. They are timed once all have begun, and then left. None if one ended first."""
        count, generator = answers * self._ranks["decode"], self._generator()
        # An event holds several tokens when decode speculates, so each says how many there are.
        counted = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        requests = [self._request(tokens, self._context - tokens, counted) for _ in range(count)]
        running, streams = asyncio.create_task(generator.run(requests)), generator.outcomes

        async def reached(events: Sequence[int]) -> bool:
            while len(streams) < count or any(
                len(s.tokens) < n for s, n in zip(streams, events, strict=True)
            ):
                if ended := [each for each in streams if each.state != "unfinished"]:
                    self._check(ended[0])
                    return False
                await asyncio.sleep(0.02)
            return True

        try:
            if not await reached([1] * count):
                return None
            starts = [len(each.tokens) + _SETTLING_EVENTS for each in streams]
            if not await reached([start + _TIMED_EVENTS + 1 for start in starts]):
                return None
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running
        gaps = [
            (each.tokens[start + _TIMED_EVENTS] - each.tokens[start])
            / _TIMED_EVENTS
            * len(each.tokens)
            / each.answer_tokens
            for each, start in zip(streams, starts, strict=True)
        ]
        return Batch(answers, tokens + fmean(each.answer_tokens for each in streams), fmean(gaps))

    async def _lone(self, tokens: int, more: dict[str, Any] | None = None) -> Outcome:
        (outcome,) = await self._generator().run([self._request(tokens, 1, more or {})])
        self._check(outcome)
        return outcome

    def _check(self, outcome: Outcome) -> None:
        if outcome.state != "completed":
            raise KvbatonError(f"a timed request to {self._client.url} failed ({outcome.error})")

    def _generator(self) -> Generator:
        return Generator(
            self._client.session, f"{self._client.url}/v1/completions", timeout=_PATIENCE_SECONDS
        )

    def _request(self, tokens: int, answer: int, more: dict[str, Any]) -> Request:
        """Token ids, so that the length is exact, and new ones, so that no cache has them."""
        body = {"model": self._model, "prompt": random.choices(_VOCABULARY, k=tokens), "max_tokens": answer}
        return Request(0, msgspec.json.encode(body | {"ignore_eos": True, "stream": True} | more))


def _ladder(low: int, high: int, factor: int) -> Iterator[int]:
    while low * 1.25 < high:
        yield low
        low *= factor
    yield high
