"""A client's JSON body: its limits, and a parse that leaves every value as the bytes that were sent."""

import codecs
from itertools import accumulate
from typing import Any

import msgspec

from kvbaton.protocol import resume
from kvbaton.router.errors import ApiError

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 128
# Bytes alone do not bound a parse: 32 MiB of `[],` is ten million lists, here and in the engine.
MAX_VALUES = 2**21  # of any kind, such as a prompt's token ids
MAX_PARTS = 2**18  # strings, arrays and objects
MAX_FIELDS = 1024

# The members of a JSON object, in order and unparsed, so that no number is rounded on its way through.
Fields = dict[str, msgspec.Raw]

_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params", resume.FIELD)
_MAX_ID_CHARACTERS = 1024
_USUAL_DEPTH = 8  # so many levels are quicker to peel than to count
_SQUARE = bytes.maketrans(b"{}", b"[]")
_STEPS = bytes.maketrans(b"[]", b"\x01\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))

split_object = msgspec.json.Decoder(Fields).decode


def raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def field(fields: Fields, name: str) -> Any:
    """One member's value; None if it is absent. One that Python cannot hold is returned unparsed."""
    if name not in fields:
        return None
    try:
        return msgspec.json.decode(fields[name])
    except ValueError:
        return fields[name]


def parse(body: bytes) -> Fields:
    """The client's fields, less any transfer parameters: those name addresses that an engine would dial."""
    # Most bodies are too short to hold too much, and have too few brackets to nest deeply.
    plain = len(body) <= MAX_PARTS and len(body.translate(None, _NOT_BRACKETS)) <= MAX_DEPTH
    levels = 0 if plain else depth(body)
    fields = _object(body.removeprefix(codecs.BOM_UTF8))
    if levels > MAX_DEPTH:
        raise _too_deep()
    # vLLM merges `vllm_xargs` into the same dictionary as the transfer parameters.
    if "vllm_xargs" in fields and bytes(fields["vllm_xargs"]).startswith(b"{"):
        fields["vllm_xargs"] = raw(_object(fields["vllm_xargs"]))
    # vLLM writes it to its log as it is.
    name = field(fields, "request_id")
    if isinstance(name, str) and not (len(name) <= _MAX_ID_CHARACTERS and name.isprintable()):
        raise ApiError(400, f"`request_id` must be up to {_MAX_ID_CHARACTERS} printable characters.")
    return fields


def depth(document: bytes) -> int:
    """How many levels valid JSON nests. Raises ApiError if it holds too much. Every long loop runs in C."""
    brackets, peeled = _brackets(document), 0
    while brackets and peeled < _USUAL_DEPTH:
        brackets, peeled = brackets.replace(b"[]", b""), peeled + 1  # the innermost level
    return peeled + max(accumulate(memoryview(brackets.translate(_STEPS)).cast("b")), default=0)


def _object(document: bytes | msgspec.Raw) -> Fields:
    try:
        fields = split_object(document)
    except msgspec.ValidationError:
        raise ApiError(400, "The request body must be a JSON object.") from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if len(fields) > MAX_FIELDS:
        raise ApiError(413, f"The request body has more than {MAX_FIELDS:,} fields.")
    for name in _TRANSFER_FIELDS:
        fields.pop(name, None)
    return fields


def _brackets(document: bytes) -> bytes:
    """Those outside strings, all square, of JSON that does not hold too much."""
    if b"\\" in document:
        document = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = document.translate(_SQUARE, _NOT_STRUCTURE)
    parts = marks.count(b'"') // 2
    if parts <= MAX_PARTS:
        marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        parts += marks.count(b"[")
    if parts > MAX_PARTS:
        raise ApiError(413, f"The request body has more than {MAX_PARTS:,} strings, arrays and objects.")
    brackets = marks.translate(None, b",")
    if len(marks) - len(brackets) >= MAX_VALUES:
        raise ApiError(413, f"The request body has more than {MAX_VALUES:,} values.")
    return brackets


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested more than {MAX_DEPTH} levels deep.")
