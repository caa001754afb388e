"""The routes that need a worker's tokenizer and not its engine. Any worker of the model will do."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

from kvbaton.router.answering import faults
from kvbaton.router.answering.dispatch import ATTEMPTS, Dispatcher
from kvbaton.router.errors import ApiError, WorkerError
from kvbaton.router.formats import legs, rewrite
from kvbaton.router.policy.placement import Worker
from kvbaton.router.workers.upstream import Answer

PATHS = ("/tokenize", "/detokenize", legs.MESSAGES_PATH + "/count_tokens")
_MOST_TRIES = 4


class Tokenizing:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._fleet, self._upstream = dispatcher.fleet, dispatcher.upstream
        self._directory = dispatcher.choices.directory
        self._open: Counter[str] = Counter()  # calls by worker, which are no part of its engine's load

    async def answer(self, request: legs.Request) -> Answer:
        answer = await self._from_any(request)
        if answer.status == 404 and await self._directory.find(request.fields):
            answer = await self._from_any(request)
        if answer.status != 200 and request.path.startswith(legs.MESSAGES_PATH):
            return replace(answer, body=rewrite.anthropic_error(answer.status, answer.body))
        return answer

    async def _from_any(self, request: legs.Request) -> Answer:
        """Workers that are gone get more tries than those that fail, since a rollout ends many at once."""
        tried: set[str] = set()
        errors: list[Answer] = []
        cause = ""
        while len(errors) < ATTEMPTS and len(tried) < _MOST_TRIES and (worker := self._place(request, tried)):
            tried.add(worker.id)
            try:
                answer = await self._ask(worker, request)
            except WorkerError as error:
                cause = str(error)
                if faults.of_error(worker, "whole", error).fate == "unreachable":
                    self._fleet.unreachable(worker)
            else:
                if answer.status < 500:
                    return answer
                errors.append(answer)
        if errors:
            return errors[-1]
        if cause:
            raise ApiError(502, f"No worker's tokenizer answered. The last, {cause}.")
        raise ApiError(503, "No worker is ready; /fleet has the state of each.")

    def _place(self, request: legs.Request, tried: set[str]) -> Worker | None:
        workers = self._fleet.snapshot()
        able = self._directory.named(request.fields, workers)
        return min(
            (worker for worker in able or workers if worker.id not in tried),
            key=lambda worker: (worker.doubted, self._open[worker.id], worker.inflight),
            default=None,
        )

    async def _ask(self, worker: Worker, request: legs.Request) -> Answer:
        self._open += Counter([worker.id])
        try:
            with ExitStack() as scope:
                return await self._upstream.generate(worker, request, legs.whole(request), scope)
        finally:
            self._open -= Counter([worker.id])
