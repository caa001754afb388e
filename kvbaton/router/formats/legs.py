"""What each engine is sent: the prefill leg, the decode leg, or the whole request."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from kvbaton.protocol.prefixes import Prompt
from kvbaton.protocol.transfer import DecodeParams, ExportParams, PrefillParams
from kvbaton.router import errors
from kvbaton.router.formats.body import Fields, field
from kvbaton.router.formats.timeline import Attempt, Leg, Timeline
from kvbaton.router.policy.placement import Worker

COMPLETIONS_PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH, MESSAGES_PATH = errors.RESPONSES_PATH, errors.MESSAGES_PATH
NAMED_PATHS = frozenset({RESPONSES_PATH, MESSAGES_PATH})  # their streams have named events
GENERATION_PATHS = frozenset({COMPLETIONS_PATH, CHAT_PATH, *NAMED_PATHS})

# What `unsplittable` names when nothing else is in the way: such a request can be one hand-over for each.
SEVERAL = ("n", "prompt")

# All that says how much is generated, or how it is delivered. The rest may shape the prompt, so it stays.
_CUT = frozenset({"max_tokens", "max_completion_tokens", "min_tokens", "stream", "stream_options"})
_PROMPTS = ("prompt_embeds", "prompt")  # in the order in which vLLM numbers them

# vLLM coerces "2" and "true", so these list the values that are safe to split, and any other runs whole.
_SPLITTABLE: dict[str, tuple[object, ...]] = {
    "best_of": (None, 1),
    "use_beam_search": (None, False),
    "prompt_logprobs": (None,),
    "prompt_logprob_token_ids": (None,),
    "prompt_embeds": (None,),
}


@dataclass(frozen=True, slots=True)
class Request:
    path: str
    fields: Fields
    headers: Mapping[str, str]  # those that go on to the engines
    # Gives a new id for a file of the prompt's hidden states on a prefill worker. None if none is wanted.
    name_export: Callable[[Worker], str] | None = None
    prompt: Prompt | None = None  # for placement, if it has been worked out already
    timeline: Timeline = dataclasses.field(default_factory=Timeline, compare=False)

    def as_leg(self, leg: Leg, attempt: Attempt | None) -> "Request":
        """Call it as the leg leaves. If the request is traced, the engine's spans go under the leg's."""
        if attempt and (trace := self.timeline.trace):
            return dataclasses.replace(self, headers={**self.headers, **trace.leg(attempt, leg)})
        return self


def prefill_leg(request: Request, params: PrefillParams) -> bytes:
    kept = {name: value for name, value in request.fields.items() if name not in _CUT}
    return _one_token(request.path, kept, params)


def export_leg(request: Request, params: ExportParams) -> bytes:
    """For the hidden states alone, of a request with one prompt."""
    dropped = {*_CUT, *_SPLITTABLE, "n", "echo"}.difference(_PROMPTS)
    thinking = field(request.fields, "thinking")
    if request.path == MESSAGES_PATH and isinstance(thinking, dict) and thinking.get("type") == "enabled":
        dropped.add("thinking")  # only a budget, which vLLM wants below the limit
    kept = {name: value for name, value in request.fields.items() if name not in dropped}
    return _one_token(request.path, kept, params)


def _one_token(path: str, fields: Fields, params: PrefillParams | ExportParams) -> bytes:
    limit = {"max_output_tokens": 1, "store": False} if path == RESPONSES_PATH else {"max_tokens": 1}
    return msgspec.json.encode({**fields, **limit, "kv_transfer_params": params})


def count_prompts(request: Request) -> int:
    return len(_prompts(request.fields, "prompt")) if request.path == COMPLETIONS_PATH else 1


def may_be_several(request: Request) -> bool:
    """A quick look: false only of a request with one choice of one prompt."""
    prompt = request.fields.get("prompt")
    return "n" in request.fields or (prompt is not None and memoryview(prompt)[0] == ord("["))


def each_prompt(request: Request) -> Iterator[Request]:
    """The request once for each of its prompts, with no other."""
    if request.path != COMPLETIONS_PATH:
        yield request
        return
    rest = {name: value for name, value in request.fields.items() if name not in _PROMPTS}
    for name in _PROMPTS:
        for prompt in _prompts(request.fields, name):
            yield Request(request.path, {**rest, name: prompt}, request.headers, timeline=request.timeline)


def decode_leg(request: Request, params: DecodeParams | Mapping[str, object]) -> bytes:
    return msgspec.json.encode({**request.fields, "kv_transfer_params": params})


def whole(request: Request) -> bytes:
    return msgspec.json.encode(request.fields)


def unsplittable(request: Request) -> str | None:
    """The field that keeps one hand-over from serving this request, if there is one."""
    fields = request.fields
    if request.path in NAMED_PATHS:  # which have none of the fields below
        # As with `truncate_prompt_tokens`, the length that is kept depends on the output limit.
        truncates = "truncation" in fields and field(fields, "truncation") != "disabled"
        return "truncation" if truncates and request.path == RESPONSES_PATH else None
    for name, safe in _SPLITTABLE.items():
        if field(fields, name) not in safe:
            return name
    if field(fields, "echo") not in (None, False) and not _echoes_only_text(request):
        return "echo"
    # At -1 the length that is kept depends on the output limit, which differs between the legs.
    truncation = field(fields, "truncate_prompt_tokens")
    if truncation is not None and not _positive(truncation):
        return "truncate_prompt_tokens"
    if field(fields, "n") not in (None, 1):
        return "n"
    return "prompt" if count_prompts(request) > 1 else None


def _prompts(fields: Fields, name: str) -> list[msgspec.Raw]:
    value = bytes(fields.get(name, b"null"))
    if value == b"null":
        return []
    if not value.startswith(b"[") or value[1:].lstrip()[:1].isdigit():
        return [fields[name]]  # text, or the token ids of one prompt
    return msgspec.json.decode(value, type=list[msgspec.Raw])


def _echoes_only_text(request: Request) -> bool:
    if request.path == CHAT_PATH:
        return False  # there, vLLM computes prompt logprobs for any echo
    limit = field(request.fields, "max_tokens")
    return field(request.fields, "logprobs") is None and (limit is None or _positive(limit))


def _positive(value: object) -> bool:
    return isinstance(value, int) and value > 0
