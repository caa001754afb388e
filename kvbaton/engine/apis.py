"""A worker's half of the Responses and Messages APIs, which vLLM's own routes serve too loosely to relay.

Their streams open before the engine has answered, and lose a failure's status or just break off. For a
request from a router, a stream is framed as `protocol/resume.py` describes. Everything here runs on the HTTP
server's loop; `patches.py` hooks it in.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.exceptions import GenerationError, VLLMValidationError

from kvbaton.engine import resume
from kvbaton.protocol.resume import ENDING, FIELD

Events = AsyncGenerator[str, None]

_CLIENT_TOOLS = ("function", "custom", "namespace")
_rank: ContextVar[int | None] = ContextVar("rank", default=None)
_counting = ContextVar("counting", default=False)


@dataclass(frozen=True)
class _Written:
    """A Responses stream that is text already."""

    events: Events


async def create_message(handler: Any, original: Callable[..., Any], request: Any, raw_request: Any) -> Any:
    """In place of the method that answers `/v1/messages`."""
    if (leg := await _leg(request, raw_request)) is None:
        return await original(request, raw_request)
    return await _answer(leg, handler, original(request, raw_request), lambda events: events)


async def create_response(
    handler: Any, original: Callable[..., Any], write: Callable[[Any], Events], request: Any, raw_request: Any
) -> Any:
    """In place of the method that answers `/v1/responses`. `write` is vLLM's way to make text of events."""
    entered = _rank.set(handler._get_data_parallel_rank(raw_request))
    try:
        leg = await _leg(request, raw_request)
        if leg or raw_request is None:
            _keep_stateless(handler, request)
        if leg is None:
            return await original(request, raw_request)
        # vLLM's other routes name a request by this header, so that its lines can be found.
        if "request_id" not in request.model_fields_set and (name := raw_request.headers.get("x-request-id")):
            request.request_id = f"resp_{name}"
        answer = await _answer(leg, handler, original(request, raw_request), write)
        return _Written(answer) if isinstance(answer, AsyncGenerator) else answer
    finally:
        _rank.reset(entered)


def written(original: Callable[[Any], Events], events: Any) -> Events:
    """In place of the Responses route's conversion of events to text."""
    return events.events if isinstance(events, _Written) else original(events)


def generate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of the engine client's `generate`."""
    if (rank := _rank.get()) is not None:
        kwargs["data_parallel_rank"] = rank  # up to 0.32, Responses ignores the header
    return original(*args, **kwargs)


async def chat_for_message(original: Callable[..., Any], request: Any, raw_request: Any) -> Any:
    """In place of the chat completion that vLLM makes of a message. A prefill leg is one token of no use."""
    params = request.kv_transfer_params or {}
    if not (params.get("do_remote_decode") or params.get("export_id")):
        return await original(request, raw_request)
    # vLLM's own connectors keep the blocks only of a request that ends by its length.
    request.ignore_eos, request.stop = True, []
    answer = await original(request, raw_request)
    for choice in getattr(answer, "choices", ()):
        choice.message.tool_calls = []  # vLLM would parse that token as a forced tool's whole arguments
    return answer


async def count_tokens(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of the method that answers `/v1/messages/count_tokens`."""
    entered = _counting.set(True)
    try:
        return await original(*args, **kwargs)
    finally:
        _counting.reset(entered)


def render_chat(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of the renderer's. A count would mark its media as sent to an engine that never got them."""
    if _counting.get():
        kwargs["skip_mm_cache"] = True
    return original(*args, **kwargs)


def _keep_stateless(handler: Any, request: Any) -> None:
    request.store = False  # the next request may go to any worker
    built_in = next((tool.type for tool in request.tools if tool.type not in _CLIENT_TOOLS), None)
    if built_in and handler.tool_server is not None:
        # Each turn of vLLM's loop is a new prompt, under the first one's transfer parameters.
        problem = f"kvbaton does not run built-in tools such as `{built_in}`: use a `function` tool."
        raise VLLMValidationError(problem, parameter="tools")


async def _leg(request: Any, raw_request: Any) -> resume.Leg | None:
    """`raw_request` is None from `prompts.py`, which only renders."""
    # A Messages request keeps no unknown fields.
    asked = None if raw_request is None else (await raw_request.json()).get(FIELD)
    return None if asked is None else resume.leg_of(asked, request)


async def _answer(leg: resume.Leg, handler: Any, answering: Awaitable[Any], write: Any) -> Any:
    """Returns once the engine has answered, so that what fails sooner gets an HTTP status."""
    with resume.entered(leg):
        try:
            answer = await answering
            if isinstance(answer, AsyncGenerator):
                batches = _batches(leg, write(answer))
                return _stream(await anext(batches), batches, leg, handler)
        except Exception:
            if not leg.preempted:  # a parser may fail on half an answer
                raise
    if leg.failure:
        raise leg.failure
    return leg.preemption() if leg.preempted else answer


async def _batches(leg: resume.Leg, events: Events) -> Events:
    """vLLM's events with their marks. Raises the engine's own error, whatever vLLM made of it."""
    held: list[str] = []
    async with aclosing(events):
        try:
            async for event in events:
                if leg.preempted or leg.failure:
                    break
                if event.startswith("event: error\n"):
                    raise GenerationError(json.loads(event.partition("data: ")[2])["error"]["message"])
                held.append(event)
                if leg.began and not leg.finished:
                    yield leg.marked(held[0]) + "".join(held[1:])
                    held.clear()
        except Exception:
            if not (leg.preempted or leg.failure):
                raise
    if leg.failure:
        raise leg.failure
    if leg.preempted:
        yield await anext(leg.preemption())
    else:
        yield leg.marked(ENDING.decode()) + "".join(held) + resume.DONE


async def _stream(first: str, rest: Events, leg: resume.Leg, handler: Any) -> Events:
    async with aclosing(rest):
        yield first
        try:
            async for batch in rest:
                yield batch
        except Exception as error:
            yield leg.marked(f"data: {handler.create_streaming_error_response(error)}\n\n") + resume.DONE
