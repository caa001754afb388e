"""How one server wants to be asked. "OpenAI-compatible" servers differ, so a short request finds out."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

import aiohttp
import msgspec

from kvbaton.bench import prompts
from kvbaton.bench.generator import Generator, Request
from kvbaton.bench.outcome import Outcome
from kvbaton.capacity.trace import Trace

_TRIAL_WORDS, _TRIAL_ANSWER = 8, 4
_BAD_FIELD, _NO_ROUTE = (400, 422), (404, 405, 501)


@dataclass(frozen=True)
class Dialect:
    model: str
    chat: bool = False
    ignore_eos: bool = True
    usage: bool = True  # whether it takes `stream_options`
    limit_field: str = "max_tokens"
    added_tokens: int = 0  # around a prompt: a start token, or the chat template

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    def body(self, prompt: str, answer_tokens: int) -> bytes:
        body: dict[str, object] = {"model": self.model, self.limit_field: answer_tokens, "stream": True}
        body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        if self.ignore_eos:
            body["ignore_eos"] = True
        if self.usage:
            body["stream_options"] = {"include_usage": True}
        return msgspec.json.encode(body)

    def requests(self, trace: Trace) -> Iterator[Request]:
        """With other words at every call, so that no run finds an earlier one's prompts in a cache."""
        salt = secrets.token_hex(8)
        for number, arrival in enumerate(trace.arrivals):
            prompt = prompts.prompt(arrival, number, trace.block_tokens, salt, self.added_tokens)
            tokens = max(1, arrival.answer_tokens)
            yield Request(arrival.at, self.body(prompt, tokens), tokens)


class NotServedError(Exception):
    def __init__(self, path: str, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.path, self.status = path, outcome.status


async def find(
    session: aiohttp.ClientSession, root: str, model: str, *, chat: bool = False, timeout: float
) -> Dialect:
    """The fullest form that the server answers. This also warms it, since a first request is often slow."""
    failures: list[NotServedError] = []
    for route in (True,) if chat else (False, True):
        for form in _forms(Dialect(model, route)):
            body = form.body(prompts.words(_TRIAL_WORDS, secrets.token_hex(8)), _TRIAL_ANSWER)
            (outcome,) = await Generator(session, root + form.path, timeout=timeout).run([Request(0, body)])
            if outcome.state == "completed":
                return replace(form, added_tokens=max(0, (outcome.prompt_tokens or 0) - _TRIAL_WORDS))
            if outcome.status not in _BAD_FIELD:
                break
        failures.append(NotServedError(form.path, outcome))
        if outcome.status not in (*_BAD_FIELD, *_NO_ROUTE):
            raise failures[-1]
    raise next((each for each in failures if each.status not in _NO_ROUTE), failures[0])


def _forms(fullest: Dialect) -> Iterator[Dialect]:
    plain = replace(fullest, ignore_eos=False)
    yield from (fullest, plain, replace(fullest, usage=False), replace(plain, usage=False))
    if fullest.chat:  # where OpenAI has renamed the field, and its newer models refuse the old name
        yield replace(plain, limit_field="max_completion_tokens")
