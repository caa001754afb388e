"""Removes the traces of a hand-over from what the client gets. All other values keep their bytes."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from kvbaton.protocol import resume
from kvbaton.router.errors import MESSAGES_PATH, error_json
from kvbaton.router.formats import events
from kvbaton.router.formats.body import Fields, field, raw, split_object

# `usage.prompt_tokens_details`; None from an engine that does not report them.
Details = dict[str, Any] | None

_DETAILS = "prompt_tokens_details"
_HAS_DETAILS = b'"prompt_tokens_details"'
_PARAMS = "kv_transfer_params"
_ABORT = re.compile(rb'"finish_reason": ?"abort"')  # a quote inside a JSON string is escaped

RESPONSE_ENDINGS = (b"response.completed", b"response.incomplete")  # the second since vLLM 0.35
_WITH_USAGE = (*RESPONSE_ENDINGS, b"message_start", b"message_delta")
# Each other API's names for a completion's details.
_INPUT_DETAILS = "input_tokens_details"
_RESPONSE_NAMES = {"cached_tokens": "cached_tokens", "created_cache_tokens": "cache_write_tokens"}
_MESSAGE_NAMES = {
    "cached_tokens": "cache_read_input_tokens",
    "created_cache_tokens": "cache_creation_input_tokens",
}


def details_of(completion: bytes) -> Details:
    """From an answer of any API, under a completion's names."""
    usage = field(split_object(completion), "usage") or {}
    if "input_tokens" not in usage:
        details: Details = usage.get(_DETAILS)
        return details
    counts, names = (
        (usage[_INPUT_DETAILS], _RESPONSE_NAMES) if _INPUT_DETAILS in usage else (usage, _MESSAGE_NAMES)
    )
    return {ours: counts[theirs] for ours, theirs in names.items() if theirs in counts} or None


def prompt_tokens_of(completion: bytes) -> int:
    """From an answer of any API. A message's `input_tokens` leaves out those that touched the cache."""
    usage = field(split_object(completion), "usage") or {}
    return sum(usage.get(name) or 0 for name in ("prompt_tokens", "input_tokens", *_MESSAGE_NAMES.values()))


def is_aborted(answer: bytes) -> bool:
    """Only a completion says so, and a response may repeat any JSON of the client's."""
    return bool(_ABORT.search(answer)) and "choices" in split_object(answer)


def has_details(document: bytes) -> bool:
    return _HAS_DETAILS in document


def completion(document: bytes, prefill: Details) -> bytes:
    """Decode's completion or chunk, with prefill's cache hits: decode counts transferred tokens as hits."""
    fields = split_object(document)
    usage = field(fields, "usage")
    if usage and usage.get(_DETAILS):
        # Decode's keys, because a stream leaves out the null ones and prefill's reply does not.
        unknown = {name: 0 if isinstance(own, int) else own for name, own in usage[_DETAILS].items()}
        usage[_DETAILS] = {name: prefill.get(name, unknown[name]) for name in unknown} if prefill else None
        fields["usage"] = raw(usage)
    if _PARAMS in fields:
        fields[_PARAMS] = raw(None)
    return msgspec.json.encode(fields)


def stream(chunk: bytes, prefill: Details) -> bytes:
    """The same for whole events. Only those with details are parsed, which is normally the last alone."""
    return events.END.join(
        events.DATA + completion(text.removeprefix(events.DATA), prefill) if _HAS_DETAILS in text else text
        for text in chunk.split(events.END)
    )


def named_whole(document: bytes, prefill: Details) -> bytes:
    """As `completion`, for a response or a message."""
    return msgspec.json.encode(_with_hits(split_object(document), prefill or {}))


def has_named_usage(chunk: bytes) -> bool:
    return any(events.NAME + name in chunk for name in _WITH_USAGE)


def named_stream(chunk: bytes, prefill: Details) -> bytes:
    """As `stream`, for named events."""

    def edited(event: bytes) -> bytes:
        has_usage = events.name_of(event) in _WITH_USAGE
        return named(event, lambda subject: _with_hits(subject, prefill or {})) if has_usage else event

    return b"".join(edited(text + events.END) for text in chunk.split(events.END)[:-1])


def named(event: bytes, edit: Callable[[Fields], Fields]) -> bytes:
    """A named event, after an edit of the response or message in it, or else of its own members."""
    fields = split_object(events.payload_of(event))
    if member := next((name for name in ("response", "message") if name in fields), None):
        fields[member] = raw(edit(split_object(fields[member])))
    else:
        fields = edit(fields)
    return event[: event.index(events.DATA)] + events.event(msgspec.json.encode(fields))


def _with_hits(fields: Fields, prefill: dict[str, Any]) -> Fields:
    if _PARAMS in fields:
        fields[_PARAMS] = raw(None)
    if not (usage := field(fields, "usage")):
        return fields
    counts, names = (
        (usage[_INPUT_DETAILS], _RESPONSE_NAMES) if _INPUT_DETAILS in usage else (usage, _MESSAGE_NAMES)
    )
    for ours, theirs in names.items():
        if (own := counts.get(theirs)) is not None:
            counts[theirs] = prefill.get(ours) or 0
            if counts is usage:  # a message's `input_tokens` are those that are in neither count
                usage["input_tokens"] += own - counts[theirs]
    if counts.get("cached_tokens_per_turn"):
        counts["cached_tokens_per_turn"] = [counts["cached_tokens"]]
    return fields | {"usage": raw(usage)}


def with_params(document: bytes, params: object) -> bytes:
    """A completion, or a stream's first events, with these `kv_transfer_params` in it or in the first."""
    if document.startswith(b"{"):
        return msgspec.json.encode(split_object(document) | {_PARAMS: raw(params)})
    if document.startswith(events.NAME):
        event, end, rest = document.partition(events.END)
        return named(event + end, lambda subject: subject | {_PARAMS: raw(params)}) + rest
    texts = document.split(events.END)
    first = next(index for index, text in enumerate(texts) if text.startswith(events.DATA + b"{"))
    texts[first] = events.DATA + with_params(texts[first].removeprefix(events.DATA), params)
    return events.END.join(texts)


def identity(opening: bytes) -> Fields:
    """What all events of a stream share, and another engine would choose anew."""
    for text in opening.split(events.END):
        if text.startswith(events.DATA):
            fields = split_object(text.removeprefix(events.DATA))
            return {name: fields[name] for name in ("id", "created") if name in fields}
    return {}


def continuation(chunk: bytes, identity: Fields) -> bytes:
    """Whole events of a resumed answer, as part of the stream that it goes on with."""

    def adopted(text: bytes) -> bytes:
        if not text.startswith(events.DATA + b"{") or text.startswith(events.ERROR):
            return text
        return events.DATA + msgspec.json.encode(split_object(text.removeprefix(events.DATA)) | identity)

    return events.END.join(map(adopted, chunk.split(events.END)))


def refusal(status: int, document: bytes) -> bytes:
    """A leg's 4xx. An echo of the input is cut where our parameters begin; they come last in each leg."""
    if _PARAMS.encode() not in document and resume.FIELD.encode() not in document:
        return document
    theirs = error_message(document).partition(_PARAMS)[0].partition(resume.FIELD)[0]
    return error_json(status, theirs.rstrip("'\", ") + "...")


def anthropic_error(status: int, document: bytes) -> bytes:
    """vLLM gives a message that fails validation an error in OpenAI's shape."""
    if document.startswith(b'{"type":"error"'):
        return document
    return error_json(status, error_message(document), MESSAGES_PATH)


def error_message(document: bytes) -> str:
    try:
        return str(msgspec.json.decode(document)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return document.decode(errors="replace")
