"""Reading a ModelDeployment out of a YAML file, with each fault told in one line."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from kvbaton.errors import KvbatonError
from kvbaton.spec.deployment import CLUSTER_RULES, KIND, ModelDeployment, Spec
from kvbaton.spec.pods import ObjectName

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000  # once aliases are expanded

_TAG = "tag:yaml.org,2002:"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as they were typed, for the schema to convert. YAML would read `1.10` as 1.1."""


for _kind in ("bool", "float", "int", "timestamp", "value"):
    _TextLoader.add_constructor(_TAG + _kind, yaml.SafeLoader.yaml_constructors[_TAG + "str"])


def parse_manifest(data: bytes) -> Spec:
    """The spec of the one ModelDeployment in `data`. Documents of other kinds are passed over."""
    return _parse(data).spec


def parse_resource(data: bytes) -> ModelDeployment:
    """All of that ModelDeployment, held to a cluster's rules as well. Its `metadata` has a name."""
    resource = _parse(data)
    try:
        _Metadata.model_validate(resource.metadata)
    except ValidationError as error:
        raise KvbatonError(f"metadata.{explain(error, _Metadata)}") from None
    if broken := [rule for rule in CLUSTER_RULES if not rule.holds(resource.spec)]:
        raise KvbatonError(f"spec: {broken[0].message}")
    return resource


class _Metadata(BaseModel):
    name: ObjectName
    namespace: ObjectName | None = None


def _parse(data: bytes) -> ModelDeployment:
    documents = [(line, value) for line, value in _documents(data) if isinstance(value, dict)]
    ours = [(line, value) for line, value in documents if value.get("kind") == KIND]
    if len(ours) > 1:
        raise KvbatonError(f"lines {ours[0][0]} and {ours[1][0]} each start a {KIND}: keep one in the file")
    if not ours:
        kinds = ", ".join(repr(value["kind"]) for _, value in documents if "kind" in value)
        raise KvbatonError(f"found {f'only {kinds}' if kinds else 'no resource'}: one needs `kind: {KIND}`")
    try:
        return ModelDeployment.model_validate(ours[0][1])
    except ValidationError as error:
        raise KvbatonError(explain(error, ModelDeployment)) from None


def _documents(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each document, with the line that it starts on."""
    if len(data) > MAX_BYTES:
        raise KvbatonError(f"it is larger than {MAX_BYTES // 2**20} MiB, the limit: is it the right file?")
    try:
        loader = _TextLoader(data)
        while loader.check_node() and (node := loader.get_node()):
            _check_tree(node)
            yield node.start_mark.line + 1, loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise KvbatonError(f"{_place(error.problem_mark)} is not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise KvbatonError(f"it is not text at offset {error.position}: save it as UTF-8") from None
    except RecursionError:
        raise _too_deep() from None


def _place(mark: yaml.Mark | None) -> str:
    """The line is quoted with escapes, since the cause is often a tab or a no-break space."""
    if mark is None or mark.buffer is None:
        return "it"
    text = mark.buffer.splitlines()[mark.line].rstrip("\0")
    return f"line {mark.line + 1} ({text[:60]!r})"


def _check_tree(root: yaml.Node) -> None:
    """Bound what aliases can expand to, and refuse a repeated key, of which YAML would keep the last."""
    pending = [(root, 1)]
    for _ in range(MAX_VALUES):
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            pending += [(item, depth + 1) for pair in node.value for item in pair]
        if not pending:
            return
    raise KvbatonError(f"a document holds more than {MAX_VALUES:,} values, the limit: is it the right file?")


def _check_keys(keys: list[yaml.ScalarNode]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
        line = key.start_mark.line + 1
        if key.value in lines:
            raise KvbatonError(f"{key.value} is set on line {lines[key.value]} and on line {line}: keep one")
        lines[key.value] = line


def _too_deep() -> KvbatonError:
    return KvbatonError(f"it is nested more than {MAX_DEPTH} levels deep, the limit: is it the right file?")


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    """The first fault in a `root`. Unknown fields lead, since a misspelled one is also reported missing."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    path = ".".join(map(str, fault["loc"]))
    match fault["type"]:
        case "extra_forbidden":
            return f"{path} is not a field: {_suggestion(path, root)}"
        case "missing":
            return f"{path} is required: add it"
        case "value_error":
            return f"{path}: {fault['ctx']['error']}"
        case "tuple_type":
            wanted = "a list, such as [--max-model-len, 4096]"
        case "model_type" | "dict_type":
            wanted = "a set of fields, each written `name: value`"
        case "string_type":
            wanted = "text, so put it in quotes"
        case "int_parsing" | "int_type":
            wanted = "a whole number"
        case _:
            wanted = fault["msg"].removeprefix("Input should be ")
    return f"{path} is {_seen(fault['input'])}: it must be {wanted}"


def _seen(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a set of fields"
    return "empty" if value is None else f"{value!r:.80}"


def _suggestion(path: str, root: type[BaseModel]) -> str:
    parent, _, name = path.rpartition(".")
    fields = list(_fields(root))
    siblings = [field for section, field in fields if section == parent]
    if homes := [f"{section}.{field}".lstrip(".") for section, field in fields if field == name]:
        return f"did you mean {' or '.join(homes)}?"
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(siblings)}" if siblings else "nest fields, do not join them by dots"


def _fields(model: type[BaseModel], section: str = "") -> Iterator[tuple[str, str]]:
    """Every field below `model`, with the path of the section that holds it."""
    for name, field in model.model_fields.items():
        alias = field.alias or name
        yield section, alias
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _fields(field.annotation, f"{section}.{alias}".lstrip("."))
