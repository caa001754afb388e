"""A client's JSON body: its limits, and a parse that leaves every value as the bytes that were sent."""

import codecs
from typing import Any

import msgspec

from kvbaton.protocol import resume
from kvbaton.router.errors import ApiError

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 128

# The members of a JSON object, in order and unparsed, so that no number is rounded on its way through.
Fields = dict[str, msgspec.Raw]

_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params", resume.FIELD)
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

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
    too_deep = f"The request body is nested more than {MAX_DEPTH} levels deep."
    try:
        fields = split_object(body.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError:
        raise ApiError(400, "The request body must be a JSON object.") from None
    except ValueError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise ApiError(400, too_deep) from None
    if deeper_than(body, MAX_DEPTH):
        raise ApiError(400, too_deep)

    fields = _without_transfer_fields(fields)
    # vLLM merges `vllm_xargs` into the same dictionary as the transfer parameters.
    if bytes(fields.get("vllm_xargs", b"")).startswith(b"{"):
        try:
            fields["vllm_xargs"] = raw(_without_transfer_fields(split_object(fields["vllm_xargs"])))
        except ValueError as error:
            raise ApiError(400, f"The request body is not valid JSON: {error}") from None
    return fields


def deeper_than(document: bytes, limit: int) -> bool:
    """Whether valid JSON nests more than `limit` levels. It uses only bytes methods, which run in C."""
    if document.count(b"[") + document.count(b"{") <= limit:
        return False
    unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(limit):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    return bool(brackets)


def _without_transfer_fields(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in _TRANSFER_FIELDS}
