"""Several choices or prompts as one hand-over each, where no engine can run the request whole.

Each part is a `Generation` in a task of its own, so it is placed, retried and resumed alone.
"""

import asyncio
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypeVar

from kvbaton.router.answering.dispatch import Dispatcher, Reply
from kvbaton.router.answering.exports import Exports
from kvbaton.router.answering.resume import Generation
from kvbaton.router.errors import error_json
from kvbaton.router.formats import events, legs, merge, rewrite
from kvbaton.router.workers.upstream import Answer

_Item = TypeVar("_Item")


def parts_of(dispatcher: Dispatcher, request: legs.Request) -> merge.Parts | None:
    """None unless the request has to be divided, and hand-overs can serve its parts."""
    if legs.unsplittable(request) not in legs.SEVERAL or dispatcher.runs_whole(request):
        return None
    return merge.divided(request)


class Fanout:
    """Answers as a `Generation` does. To close `scope` cancels every part."""

    _streams: merge.Streams | None = None

    def __init__(
        self, dispatcher: Dispatcher, request: legs.Request, parts: merge.Parts, scope: ExitStack
    ) -> None:
        self._dispatcher, self._request, self._parts, self._scope = dispatcher, request, parts, scope
        self.seats = len(parts.requests)
        self._tasks: list[asyncio.Task[None]] = []
        self._begun: asyncio.Queue[tuple[int, Reply] | Exception] = asyncio.Queue()
        # A part reads no more from its engine while it waits here, so a slow client holds one read of each.
        self._chunks: asyncio.Queue[tuple[int, bytes] | Exception] = asyncio.Queue(1)

    async def begin(self) -> Answer:
        """Waits for every part, so that a refusal of any is the whole answer."""
        self._scope.callback(self._cancel)
        requests, choices = self._parts.requests, self._parts.choices
        # It may take a worker's tokenizer, so the choices of a prompt share it.
        prompts = await asyncio.gather(*map(self._dispatcher.prompt_of, requests[::choices]))
        self._tasks = [
            asyncio.create_task(self._run(index, replace(request, prompt=prompts[index // choices])))
            for index, request in enumerate(requests)
        ]
        replies: dict[int, Reply] = {}
        while len(replies) < len(self._tasks):
            index, reply = _unless_failed(await self._begun.get())
            if reply.answer.code != 200:
                self._cancel()
                return _refusal(reply.answer)
            replies[index] = reply

        first, bodies = replies[0], [replies[index].answer.body for index in sorted(replies)]
        if first.answer.stream:
            self._streams = merge.Streams(bodies, self._parts.choices)
        body = self._streams.opening if self._streams else merge.whole(bodies, self._parts.choices)
        with closing(Exports(self._dispatcher, self._request)) as exports:
            params = await exports.params(replace(first, prefill=None))
        return replace(first.answer, body=rewrite.with_params(body, params) if params else body)

    async def read(self) -> bytes:
        while self._streams and not self._streams.ended:
            if ready := self._streams.events(*_unless_failed(await self._chunks.get())):
                return ready
        return b""

    def error_event(self, status: int, message: str) -> bytes:
        return events.event(error_json(status, message))

    async def _run(self, index: int, request: legs.Request) -> None:
        reply = None
        try:
            with ExitStack() as scope:
                generation = Generation(self._dispatcher, request, scope)
                reply = await generation.begin_part()
                self._begun.put_nowait((index, reply))
                while reply.answer.stream and (chunk := await generation.read()):
                    await self._chunks.put((index, chunk))
        except Exception as error:
            await (self._chunks.put(error) if reply else self._begun.put(error))

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


def _unless_failed(item: tuple[int, _Item] | Exception) -> tuple[int, _Item]:
    if isinstance(item, Exception):
        raise item
    return item


def _refusal(answer: Answer) -> Answer:
    """One that came as a stream ends here, since its part has been cancelled."""
    if answer.stream is None:
        return answer
    return replace(answer, body=events.event(events.first_result(answer.body) or b"") + events.DONE)
