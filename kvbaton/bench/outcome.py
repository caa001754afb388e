"""What became of one streamed request. No I/O and no clock."""

import itertools
from array import array
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

State = Literal["unfinished", "completed", "refused", "failed"]
_LONGEST_LINE_BYTES = 2**22
_LONGEST_ERROR = 300
_MOST_TOKENS = 10**9


@dataclass(slots=True)
class Outcome:
    """Times are `time.perf_counter`'s, and spans are seconds.

    Latency counts from `due`, so a generator that falls behind cannot make a server look better.
    """

    due: float
    sent: float
    tokens: MutableSequence[float] = field(default_factory=lambda: array("d"))  # each event with some
    ended: float = 0.0  # the answer's last event, or the failure
    state: State = "unfinished"
    status: int = 0  # 0 until the server gives one
    headers: Mapping[str, str] = field(default_factory=dict)
    error: str = ""  # may quote the server
    finish_reason: str = ""
    # The server's own counts, where it gives them.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    asked_tokens: int | None = None  # the most that the request allowed, where the generator is told
    body: bytes = b""  # only where the generator is told to keep it

    @property
    def first(self) -> float:
        return self.tokens[0] - self.due

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.tokens)]

    @property
    def whole(self) -> float:
        return self.ended - self.due

    @property
    def known_tokens(self) -> int | None:
        """Of the answer. One that ends for its length has those asked for, however many events held them."""
        return self.completion_tokens or (self.asked_tokens if self.finish_reason == "length" else None)

    @property
    def answer_tokens(self) -> int:
        return self.known_tokens or len(self.tokens)

    @property
    def per_token(self) -> float | None:
        """After the first. An event may hold several tokens, so this is not the mean gap."""
        return (self.ended - self.tokens[0]) / (self.answer_tokens - 1) if self.answer_tokens > 1 else None


class BadAnswerError(Exception):
    """A stream that began well and is no whole answer."""


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Reader:
    """Fills an outcome from server-sent events, of completions or of chat, however the bytes are cut."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._rest, self._done = outcome, b"", False
        self._empty: set[int] = set()  # the places in `tokens` of events with no text

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        if len(self._rest) > _LONGEST_LINE_BYTES:
            raise BadAnswerError(f"the answer has a line of over {_LONGEST_LINE_BYTES >> 20} MiB")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                self._event(payload, now)

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        if not self._outcome.tokens:
            raise BadAnswerError("the answer is no stream of tokens")
        if not (self._outcome.finish_reason or self._done):
            raise BadAnswerError("the stream ended before the answer did")
        if self._empty:
            self._outcome.tokens = array("d", self._without_keep_alives())

    def _without_keep_alives(self) -> Sequence[float]:
        """An event with no text is a special token or a gateway's keep-alive. Only the count can tell."""
        times, count = self._outcome.tokens, self._outcome.known_tokens
        texts = [place for place in range(len(times)) if place not in self._empty]
        if count == len(times):
            return times
        if not texts:
            return times[-count:] if count else times
        return [times[place] for place in texts] if count and count < len(times) else times[texts[0] :]

    def _event(self, payload: bytes, now: float) -> None:
        outcome = self._outcome
        if payload == b"[DONE]":
            self._done = True
            return
        try:
            event = _decode(payload)
        except (ValueError, RecursionError) as error:
            raise BadAnswerError("the stream has an event that is not OpenAI's") from error
        if event.error or event.object == "error":
            raise BadAnswerError(f"the stream broke off: {complaint(payload)}")
        if usage := event.usage:
            outcome.prompt_tokens = count_of(usage.prompt_tokens)
            outcome.completion_tokens = count_of(usage.completion_tokens)
            if details := usage.prompt_tokens_details:
                outcome.cached_tokens = count_of(details.cached_tokens, least=0)
        if not event.choices or outcome.finish_reason:
            return
        choice = event.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise BadAnswerError(f"the stream broke off: its finish_reason is {choice.finish_reason}")
        delta = choice.delta or {}
        if choice.text or any(value for name, value in delta.items() if name != "role"):
            outcome.tokens.append(now)
        # An event that only opens a chat is no token, nor is one that only ends an answer with text.
        elif len(self._empty) == len(outcome.tokens) if choice.finish_reason else not delta.get("role"):
            self._empty.add(len(outcome.tokens))
            outcome.tokens.append(now)
        outcome.ended, outcome.finish_reason = now, choice.finish_reason or ""


def count_of(said: object, least: int = 1) -> int | None:
    """A server's count of tokens. What cannot be one, such as -1, is not known."""
    return said if isinstance(said, int) and least <= said <= _MOST_TOKENS else None


def complaint(body: bytes) -> str:
    """The message in an error's body, in any of the shapes that servers give it, as one printable line."""
    try:
        said = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        said = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(said, dict):
            said = said.get(key) or said
    printable = "".join(each if each.isprintable() else " " for each in str(said)[:_LONGEST_ERROR])
    return " ".join(printable.split())
