"""Chooses how a request is answered, and has the way of the APIs whose streams have named events."""

from contextlib import ExitStack
from dataclasses import replace

from kvbaton.router.answering import fanout
from kvbaton.router.answering.dispatch import Dispatcher
from kvbaton.router.answering.resume import Generation
from kvbaton.router.errors import ApiError
from kvbaton.router.formats import legs, named, rewrite
from kvbaton.router.formats.body import field
from kvbaton.router.workers.upstream import Answer

_STATEFUL = {
    "previous_response_id": "Send the earlier turns in `input`",
    "conversation": "Send the earlier turns in `input`",
    "background": "Use `stream` for a long answer",
    "store": "Set it to false, or leave it out",
}


Answering = Generation | fanout.Fanout


def generation(dispatcher: Dispatcher, request: legs.Request, scope: ExitStack) -> Answering:
    if request.path in legs.NAMED_PATHS:
        if request.path == legs.RESPONSES_PATH:
            _refuse_state(request)
        return NamedGeneration(dispatcher, request, scope)
    several = legs.may_be_several(request) and dispatcher.splits
    if several and (parts := fanout.parts_of(dispatcher, request)):
        return fanout.Fanout(dispatcher, request, parts, scope)
    return Generation(dispatcher, request, scope)


def _refuse_state(request: legs.Request) -> None:
    for name, cure in _STATEFUL.items():
        if field(request.fields, name) not in (None, False):
            raise ApiError(400, f"`{name}` needs stored responses, and kvbaton stores none. {cure}.")


class NamedGeneration(Generation):
    """For `/v1/responses` and `/v1/messages`."""

    _part: named.Part
    _transcript: named.Transcript

    async def begin(self) -> Answer:
        answer = await super().begin()
        if answer.code == 200 or self._request.path != legs.MESSAGES_PATH:
            return answer
        return replace(answer, body=rewrite.anthropic_error(answer.status, answer.body))

    async def read(self) -> bytes:
        chunk = b"" if self._part.done else await super().read()
        if not chunk and self._part.error:
            raise ApiError(self._part.error[0], f"{self._cause('interruption')}.")
        return chunk

    def error_event(self, status: int, message: str) -> bytes:
        return named.error_event(self._request.path, status, message, self._transcript.count)

    def _new_part(self) -> named.Part:
        if not self._steps:
            self._transcript = named.Transcript()
        self._transcript.rewind()
        return named.Part(self._stop_reason)

    async def _events(self, chunk: bytes) -> bytes:
        stream = self._reply.answer.stream
        assert stream
        if stream.marks is None:
            worker = self._reply.worker.id
            raise ApiError(502, f"{worker} cannot stream this route: run the same kvbaton on both.")
        chunk = self._transcript.news(self._part.events(chunk, stream.marks))
        if self._edits and rewrite.has_named_usage(chunk):
            return rewrite.named_stream(chunk, await self._hits())
        return chunk

    async def _edited(self, body: bytes) -> bytes:
        return rewrite.named_whole(body, await self._hits())
