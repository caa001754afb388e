"""Several choices or prompts as requests of one each, and their answers as vLLM's one answer. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from kvbaton.router.errors import ApiError
from kvbaton.router.formats import events, legs, rewrite
from kvbaton.router.formats.body import Fields, field, raw, split_object

MAX_PARTS = 128
MAX_BYTES = 128 * 2**20  # of all parts' bodies, since each is sent on its own

_DETAILS = "prompt_tokens_details"
_split_list = msgspec.json.Decoder(list[Fields]).decode


@dataclass(frozen=True, slots=True)
class Parts:
    requests: list[legs.Request]  # by the index of their choice in the answer
    choices: int  # for each prompt


def divided(request: legs.Request) -> Parts:
    """Raises ApiError for what vLLM would refuse of the whole and of no part, and beyond the limits."""
    fields, choices = request.fields, _number(request.fields, "n", int, 1)
    if choices < 1:
        raise ApiError(400, f"n must be at least 1, got {choices}.")
    if choices > 1 and _number(fields, "temperature", float, None) == 0:
        raise ApiError(400, f"n must be 1 when using greedy sampling, got {choices}.")
    prompts = max(1, legs.count_prompts(request))
    cure = "No engine here can run it whole, so each is a hand-over of its own. Send several requests"
    if prompts * choices > MAX_PARTS:
        raise ApiError(
            400, f"This request has {prompts * choices} choices, and {MAX_PARTS} is the most. {cure}."
        )

    single = replace(request, fields={name: value for name, value in fields.items() if name != "n"})
    each = list(legs.each_prompt(single)) or [single]
    if choices * sum(len(value) for one in each for value in one.fields.values()) > MAX_BYTES:
        raise ApiError(413, f"This request's choices take more than {MAX_BYTES // 2**20} MiB in all. {cure}.")
    seed = _number(fields, "seed", int, -1)
    return Parts([_seeded(one, seed, index) for one in each for index in range(choices)], choices)


def _number(fields: Fields, name: str, kind: type, default: Any) -> Any:
    """vLLM takes "2" for 2."""
    try:
        return (
            default if (value := field(fields, name)) is None else msgspec.convert(value, kind, strict=False)
        )
    except msgspec.ValidationError:
        raise ApiError(400, f"`{name}` must be {'an integer' if kind is int else 'a number'}.") from None


def _seeded(request: legs.Request, seed: int, index: int) -> legs.Request:
    """vLLM adds a choice's index to the seed, and takes -1 for no seed."""
    if seed == -1 or not index:
        return request
    own = seed + index - 2**64 * (seed + index >= 2**63)  # the same 64 bits, in the range that vLLM accepts
    return replace(request, fields=request.fields | {"seed": raw(own)})


def whole(bodies: Sequence[bytes], choices: int) -> bytes:
    documents = [split_object(body) for body in bodies]
    merged = documents[0] | {
        "choices": raw([_indexed(document, index) for index, document in enumerate(documents)]),
        "usage": _usage(documents, choices, reported=-1),
    }
    if "metrics" in merged:
        merged["metrics"] = raw(None)  # vLLM has them only for one choice
    return msgspec.json.encode(merged)


class Streams:
    """`openings` are the first events of each part, of which `opening` is made."""

    def __init__(self, openings: Sequence[bytes], choices: int) -> None:
        self._choices = choices
        self._identity = rewrite.identity(openings[0])
        self._usages: dict[int, Fields] = {}  # each part's last chunk
        self._open = len(openings)
        # Each part's first event leads, since a chat names the role of every choice before any token.
        halves = [opening.partition(events.END) for opening in openings]
        firsts = [self.events(index, first + end) for index, (first, end, _) in enumerate(halves)]
        rests = [self.events(index, rest) for index, (_, _, rest) in enumerate(halves)]
        self.opening = b"".join(firsts + rests)

    @property
    def ended(self) -> bool:
        return not self._open

    def events(self, index: int, chunk: bytes) -> bytes:
        """What the client gets for some whole events of one part."""
        return b"".join(self._event(index, text + events.END) for text in chunk.split(events.END)[:-1])

    def _event(self, index: int, event: bytes) -> bytes:
        if self.ended:
            return b""
        if event == events.DONE:
            self._open -= 1
            return self._ending() if self.ended else b""
        if event.startswith(events.ERROR):
            self._open = 0
            return event + events.DONE
        if not event.startswith(events.DATA):
            return event
        chunk = split_object(events.payload_of(event)) | self._identity
        if bytes(chunk["choices"]) == b"[]":
            self._usages[index] = chunk
            return b""
        return events.event(msgspec.json.encode(chunk | {"choices": raw([_indexed(chunk, index)])}))

    def _ending(self) -> bytes:
        if not self._usages:
            return events.DONE
        chunks = [self._usages[index] for index in sorted(self._usages)]
        last = {name: value for name, value in chunks[0].items() if name != "metrics"}
        last["usage"] = _usage(chunks, self._choices, reported=0)
        return events.event(msgspec.json.encode(last)) + events.DONE


def _indexed(document: Fields, index: int) -> Fields:
    return _split_list(document["choices"])[0] | {"index": raw(index)}


def _usage(documents: Sequence[Fields], choices: int, reported: int) -> msgspec.Raw:
    """A prompt counts once. vLLM gives the cache hits of only one, whose place in the list is `reported`."""
    usages = [field(document, "usage") for document in documents]
    by_prompt = [usages[start : start + choices] for start in range(0, len(usages), choices)]
    # The choice that came first: the others hit what it had computed.
    total = dict(
        min(by_prompt[reported], key=lambda usage: (usage.get(_DETAILS) or {}).get("cached_tokens") or 0)
    )
    total["prompt_tokens"] = sum(each[0]["prompt_tokens"] for each in by_prompt)
    total["completion_tokens"] = sum(usage["completion_tokens"] for usage in usages)
    total["total_tokens"] = total["prompt_tokens"] + total["completion_tokens"]
    if counts := total.get(kinds := "completion_tokens_details"):
        total[kinds] = {
            name: count if count is None else sum((usage.get(kinds) or {}).get(name) or 0 for usage in usages)
            for name, count in counts.items()
        }
    return raw(total)
