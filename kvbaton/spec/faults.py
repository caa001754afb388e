"""Telling what is wrong with a resource in one line, with the field's path and the cure."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

_Path = tuple[int | str, ...]

_LISTS = {
    "engineArgs": "[--max-model-len, 4096]",
    "env": "[{name: OMP_NUM_THREADS, value: 4}]",
    "imagePullSecrets": "[{name: registry}]",
    "layers": "[2, 15, 27]",
}


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    """The first fault in a `root`. Unknown fields lead, since a misspelled one is also reported missing."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    place, context = fault["loc"], fault.get("ctx", {})
    path = _written(place)
    match fault["type"]:
        case "extra_forbidden":
            return f"{path} is not a field: {_suggestion(place, root)}"
        case "missing":
            return f"{path} is required: add it"
        case "value_error" if not place:
            return str(context["error"])
        case "value_error":
            # A message about one piece of text quotes it, which says more than its index.
            quoted = isinstance(place[-1], int) and not isinstance(fault["input"], Mapping)
            return f"{_written(place[:-1]) if quoted else path}: {context['error']}"
        case "too_long" | "string_too_long":
            unit = "characters" if isinstance(fault["input"], str) else "entries"
            return f"{path} has more than {context['max_length']:,} {unit}, the limit: shorten it"
        case "tuple_type":
            wanted = f"a list, such as {_LISTS.get(str(place[-1]), '[a, b]')}"
        case "model_type" | "dict_type":
            wanted = "a set of fields, each written `name: value`"
        case "string_type":
            wanted = "text" if fault["input"] is None else "text, so put it in quotes"
        case "int_parsing" | "int_type" | "int_from_float":
            wanted = "a whole number"
        case "bool_parsing" | "bool_type":
            wanted = "true or false"
        case _:
            wanted = fault["msg"].removeprefix("Input should be ")
    return f"{path} is {_seen(fault['input'])}: it must be {wanted}"


def _written(path: _Path) -> str:
    """As the API server writes it."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _seen(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a set of fields"
    return "empty" if value is None else f"{value!r:.80}"


def _suggestion(place: _Path, root: type[BaseModel]) -> str:
    parent, name = tuple(part for part in place[:-1] if isinstance(part, str)), str(place[-1])
    fields = list(_fields(root))
    siblings = [field[-1] for field, _ in fields if field[:-1] == parent]
    homes = [_written(field) for field, in_a_list in fields if field[-1] == name and not in_a_list]
    if "." in name:
        return "nest fields, do not join them by dots"
    if homes and len(parent) == len(place[:-1]):
        return f"did you mean {' or '.join(homes)}?"
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(siblings)}"


def _fields(model: type[BaseModel], above: _Path = ()) -> Iterator[tuple[tuple[str, ...], bool]]:
    """The path of every field below `model`, without indexes, and whether it lies in a list's item."""
    for name, field in model.model_fields.items():
        path = (*above, field.alias or name)
        yield tuple(part for part in path if isinstance(part, str)), 0 in path
        for section in _sections(field.annotation):
            yield from _fields(section, (*path, 0) if field.default == () else path)


def _sections(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _sections(inner)
