"""A worker's half of resuming an answer: it marks events with their tokens, and goes on from such marks.

A resumed request is the client's own, so vLLM renders the same prompt and builds the same parsers. The tokens
so far are replayed through its detokenizer and parsers, and the events that they give are dropped. Only the
engine core sees them as prompt. Everything here runs on the HTTP server's loop; `patches.py` hooks it in.
"""

import asyncio
import copy
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec
import numpy as np
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.outputs import LogprobsLists

from kvbaton.engine import determinism
from kvbaton.protocol.resume import FIELD, MARK, OBSTACLE, RECOMPUTED, STOPPED, Resume

_MARK, _OBSTACLE = MARK.decode(), OBSTACLE.decode()
DONE = "data: [DONE]\n\n"
_ENDINGS = (DONE, 'data: {"error"')
_STEPS_PER_TURN = 64  # a replay shares the loop with every stream of this worker

_current: ContextVar["Leg | None"] = ContextVar("leg", default=None)


def obstacle(prompt: dict[str, Any], params: Any, config: Any) -> str | None:
    """What keeps state that a longer prompt does not restore. `params` include the server's defaults."""
    found = {
        "media": prompt["type"] != "token",
        "several choices": params.n > 1,
        "the prompt's logprobs": params.prompt_logprobs is not None,
        "a grammar": params.structured_outputs is not None,
        "seeded sampling": params.seed is not None and params.temperature > 0,
        # Prefill would compute the answer's tokens again, and the codec round them. Unseeded sampling has no
        # numbers to keep.
        "reproducible numbers to keep (`deterministic`)": determinism.is_on() and params.temperature == 0,
        # Not `repetition_penalty`, which treats prompt and answer alike.
        "`presence_penalty`": params.presence_penalty,
        "`frequency_penalty`": params.frequency_penalty,
        "`bad_words`": params.bad_words,
        "`thinking_token_budget`": params.thinking_token_budget is not None,
        "`repetition_detection`": params.repetition_detection is not None,
        "a custom logits processor": config.model_config.logits_processors,
        "a watermark": config.watermark_config is not None and params.watermarking is not False,
    }
    return next((name for name, present in found.items() if present), None)


class Leg:
    """One request that came with `FIELD`."""

    def __init__(self, resume: Resume, request: Any) -> None:
        self._resume = resume
        self._tokens = [token for step in resume.steps for token in step]
        self._streams = bool(request.stream)
        self._is_split = bool(request.kv_transfer_params)
        self.is_prefill = self._is_split and bool(request.kv_transfer_params.get("do_remote_decode"))
        self.preempted = self.finished = False
        self.failure: Exception | None = None  # the engine's
        self._prompts = 0
        self._replayed: list[Any] = []
        self._replaying = False
        self.began = False  # whether this engine has added a token
        self._obstacle: str | None = None
        self._mark: str | None = ""  # for the next event. The first always has one, to show that we mark.
        if getattr(request, "use_beam_search", False):
            self._obstruct("beam search")
        elif getattr(request, "echo", False) and hasattr(request, "messages"):
            self._obstruct("`echo` in a chat")  # an event of its own, between a mark and its text

    def check(self, prompt: dict[str, Any], params: Any, config: Any) -> None:
        """vLLM checks the client's prompt only, and an engine core dies of a bad one."""
        self._prompts += 1
        found = "several prompts" if self._prompts > 1 else self._obstacle or obstacle(prompt, params, config)
        if found:
            self._obstruct(found)
        model, tokens = config.model_config, self._tokens
        length = len(prompt.get("prompt_token_ids") or ()) + len(tokens)
        if self._is_split and length == 1 and not self._resume.runs_whole:
            problem = "A prompt of one token leaves nothing to hand over: send a longer one."
        elif not tokens:
            return
        elif found:
            problem = f"An answer with {found} cannot be resumed."
        elif max(tokens) >= model.get_vocab_size():
            problem = f"The answer so far has the token {max(tokens)}, which this model lacks."
        elif length >= model.max_model_len or (not self.is_prefill and len(tokens) >= params.max_tokens):
            problem = f"The answer so far has {len(tokens)} tokens, and this worker allows no more."
        else:
            return
        raise VLLMValidationError(problem)

    async def continued(self, request: Any, processor: Any) -> Any:
        """The request for the engine core. vLLM's output `processor` has just been given the client's own."""
        if not self._tokens:
            return request
        params = copy.copy(request.sampling_params)
        if not self.is_prefill:
            try:
                await self._replay(request.request_id, params, processor)
            except BaseException:
                processor.abort_requests([request.request_id], internal=True)
                raise
            params.max_tokens -= len(self._tokens)
            params.min_tokens = max(0, params.min_tokens - len(self._tokens))
        prompt = [*request.prompt_token_ids, *self._tokens]
        return msgspec.structs.replace(request, prompt_token_ids=prompt, sampling_params=params)

    async def _replay(self, request_id: str, params: Any, processor: Any) -> None:
        state = processor.request_states[request_id]
        for count, step in enumerate(self._resume.steps, start=1):
            logprobs = None if params.num_logprobs is None else _placeholders(step)
            processor.process_outputs([EngineCoreOutput(request_id, step, logprobs)])
            output = state.queue.get_nowait()
            if not processor.request_states.get(request_id) or (self._streams and output is None):
                raise VLLMValidationError("This worker's settings would have given another answer so far.")
            if self._streams:
                self._replayed.append(output)
            if count % _STEPS_PER_TURN == 0:
                await asyncio.sleep(0)
        state.is_prefilling = True  # or vLLM's metrics would miss the prompt and the first token

    async def outputs(self, outputs: AsyncGenerator[Any, None], params: Any) -> AsyncGenerator[Any, None]:
        """The engine's outputs, after the replayed ones."""
        try:
            with entered(self):
                output = await anext(outputs)  # which submits the request
            self._replaying = True
            for count, earlier in enumerate(self._replayed, start=1):
                yield earlier
                if count % _STEPS_PER_TURN == 0:
                    await asyncio.sleep(0)
            self._replaying, self._replayed = False, []
            yield self._noted(output, params)
            async for output in outputs:
                yield self._noted(output, params)
        except Exception as error:
            self.failure = error
            raise
        finally:
            await outputs.aclose()

    def _noted(self, output: Any, params: Any) -> Any:
        choice = output.outputs[0]
        made = choice.token_ids if self._streams else choice.token_ids[len(self._tokens) :]
        self.began = self.began or bool(made)
        self.finished = bool(choice.finish_reason)
        if self._tokens:  # they would count the answer's tokens, and a message's usage subtracts them
            output.num_cached_tokens = output.num_cache_creation_tokens = 0
        if not choice.finish_reason:
            self._note(made)
        elif self._gave_back(choice, params):
            self.preempted = True
            choice.finish_reason = "length"  # which vLLM, unlike an error, does not log
            if not self._streams:
                if choice.logprobs is not None or choice.routed_experts is not None:
                    self._obstruct("values for each token")
                self._note(made)
        elif choice.finish_reason == "error":
            self.failure = GenerationError("Internal server error")
        return output

    def _gave_back(self, choice: Any, params: Any) -> bool:
        if choice.finish_reason == "error":
            # vLLM's own scheduler keeps a preempted request, which our connector then fails. Only a
            # grammar can also fail one that has tokens.
            return self.began and params.structured_outputs is None and not self._resume.runs_whole
        # A client may stop at this very word. vLLM then reports the client's own string object.
        return choice.stop_reason == RECOMPUTED and not any(choice.stop_reason is s for s in params.stop)

    def _note(self, step: Any) -> None:
        if step and not self._obstacle:
            self._mark = f"{self._mark or ''}{list(step)},"

    def _obstruct(self, found: str) -> None:
        self._obstacle, self._mark = found, _OBSTACLE + found

    async def events(self, events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
        """vLLM's events with their marks. It makes each output's events before it takes the next output."""
        async with aclosing(events):
            async for event in events:
                if self.preempted:
                    break  # at an ending, vLLM lets go of text that its stop strings and parsers held back
                if event.startswith(_ENDINGS):
                    yield event
                elif not self._replaying:
                    yield self.marked(event)
        if self.preempted:
            async for event in self.preemption():
                yield event

    async def preemption(self) -> AsyncGenerator[str, None]:
        """vLLM writes no such event for a request that has no token yet."""
        choice = {"index": 0, "finish_reason": "stop", "stop_reason": self._resume.stop_reason}
        yield self.marked(f"data: {msgspec.json.encode({'choices': [choice]}).decode()}\n\n") + DONE

    def marked(self, event: str) -> str:
        mark, self._mark = self._mark, None
        return event if mark is None else f"{event[:-2]}{_MARK}{mark}\n\n"


def leg_of(asked: object, request: Any) -> Leg:
    """`asked` is the request's value for `FIELD`."""
    try:
        return Leg(msgspec.convert(asked, Resume), request)
    except msgspec.ValidationError as error:
        raise VLLMValidationError(f"{FIELD} is not valid: {error}") from None


@contextmanager
def entered(leg: Leg | None) -> Iterator[None]:
    """What the engine is asked for within this block is that leg's answer."""
    token = _current.set(leg)
    try:
        yield
    finally:
        _current.reset(token)


async def create(original: Callable[..., Awaitable[Any]], request: Any, raw_request: Any = None) -> Any:
    """In place of the method that answers a completion route."""
    if FIELD not in request.model_extra:
        return await original(request, raw_request)
    leg, answer = leg_of(request.model_extra.pop(FIELD), request), None
    try:
        # A beam search makes an engine request of each step, and none of them is the answer.
        with entered(None if request.use_beam_search else leg):
            answer = await original(request, raw_request)
    except Exception:
        if not leg.preempted:  # a parser may fail on half an answer
            raise
    if isinstance(answer, AsyncGenerator):
        return leg.events(answer)
    return leg.preemption() if leg.preempted else answer


def generate(original: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In place of the engine client's `generate`."""
    if (leg := _current.get()) is None:
        return _unless_aborted(original(*args, **kwargs))
    prompt, params = args[:2]
    leg.check(prompt, params, config)
    return leg.outputs(_unless_aborted(original(*args, **kwargs)), params)


async def _unless_aborted(outputs: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """vLLM serves an aborted answer as a success, and even reports `tool_calls` if half of it parses."""
    async with aclosing(outputs):
        async for output in outputs:
            if any(choice.finish_reason == "abort" for choice in output.outputs):
                raise GenerationError(STOPPED.decode())
            yield output


async def submit(original: Callable[[Any], Awaitable[None]], processor: Any, request: Any) -> None:
    """In place of the call that sends a request to the engine core."""
    leg = _current.get()
    # vLLM also sends a stand-in for a request that it has refused, of which its processor knows nothing.
    if leg and request.request_id in processor.request_states:
        request = await leg.continued(request, processor)
    await original(request)


def _placeholders(step: list[int]) -> Any:
    """Logprobs that no client sees. vLLM needs their tokens to place and spell those that follow."""
    count = len(step)
    return LogprobsLists(np.array(step)[:, None], np.zeros((count, 1)), np.ones(count, dtype=np.int64))
