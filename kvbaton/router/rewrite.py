"""Removes the traces of a hand-over from what the client gets. All other values keep their bytes."""

from typing import Any

import msgspec

from kvbaton.protocol import resume
from kvbaton.router import events
from kvbaton.router.body import Fields, field, raw, split_object
from kvbaton.router.errors import error_json

# `usage.prompt_tokens_details`; None from an engine that does not report them.
Details = dict[str, Any] | None

_DETAILS = "prompt_tokens_details"
_HAS_DETAILS = b'"prompt_tokens_details"'
_PARAMS = "kv_transfer_params"


def details_of(completion: bytes) -> Details:
    usage = field(split_object(completion), "usage") or {}
    details: Details = usage.get(_DETAILS)
    return details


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


def with_params(document: bytes, params: object) -> bytes:
    """A completion, or a stream's first events, with these `kv_transfer_params` in it or in the first."""
    if document.startswith(b"{"):
        return msgspec.json.encode(split_object(document) | {_PARAMS: raw(params)})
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


def error_message(document: bytes) -> str:
    try:
        return str(msgspec.json.decode(document)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return document.decode(errors="replace")
