"""Reading a ModelDeployment out of a YAML file, with each fault told in one line."""

from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from kvbaton.errors import KvbatonError
from kvbaton.spec.combinations import CLUSTER_RULES
from kvbaton.spec.deployment import KIND, ModelDeployment, Spec
from kvbaton.spec.faults import explain
from kvbaton.spec.pods import ObjectName
from kvbaton.spec.scalars import Unquoted

MAX_BYTES = 2**20
MAX_DEPTH = 64
MAX_VALUES = 100_000  # once aliases are expanded

_TAG = "tag:yaml.org,2002:"
_UNQUOTED = "!unquoted"
_VERBATIM = ("podTemplate", "valueFrom")  # the fields whose contents our schema does not know


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as they were typed, for the schema to convert."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        unquoted = kind is yaml.ScalarNode and implicit[0]
        return _UNQUOTED if unquoted and tag not in (_TAG + "null", _TAG + "merge") else tag


def _unquoted(loader: _TextLoader, node: yaml.ScalarNode) -> Unquoted:
    return Unquoted(loader.construct_scalar(node))


for _tag in (_UNQUOTED, *(_TAG + kind for kind in ("bool", "float", "int", "timestamp"))):
    _TextLoader.add_constructor(_tag, _unquoted)
for _kind in ("binary", "omap", "pairs", "set"):  # JSON has none of these
    del _TextLoader.yaml_constructors[_TAG + _kind]


def parse_manifest(data: bytes) -> Spec:
    """The spec of the one ModelDeployment in `data`. Documents of other kinds are passed over."""
    return _parse(data, numbers=False).spec


def parse_resource(data: bytes) -> ModelDeployment:
    """All of that ModelDeployment, held to a cluster's rules as well. Its `metadata` has a name."""
    resource = _parse(data, numbers=True)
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


def _parse(data: bytes, *, numbers: bool) -> ModelDeployment:
    documents = [(line, value) for line, value in _documents(data) if isinstance(value, dict)]
    ours = [(line, value) for line, value in documents if value.get("kind") == KIND]
    if len(ours) > 1:
        raise KvbatonError(f"lines {ours[0][0]} and {ours[1][0]} each start a {KIND}: keep one in the file")
    if not ours:
        kinds = ", ".join(repr(value["kind"]) for _, value in documents if "kind" in value)
        raise KvbatonError(f"found {f'only {kinds}' if kinds else 'no resource'}: one needs `kind: {KIND}`")
    try:
        return ModelDeployment.model_validate(_settled(ours[0][1], numbers=numbers))
    except ValidationError as error:
        raise KvbatonError(explain(error, ModelDeployment)) from None


def _settled(value: Any, *, numbers: bool, verbatim: bool = False) -> Any:
    """With what is verbatim read as kubectl reads it, and with `numbers`, all whole numbers too."""
    if isinstance(value, list):
        return [_settled(item, numbers=numbers, verbatim=verbatim) for item in value]
    if isinstance(value, dict):
        return {
            str(key): _settled(item, numbers=numbers, verbatim=verbatim or key in _VERBATIM)
            for key, item in value.items()
        }
    if isinstance(value, Unquoted):
        return value.typed if verbatim or (numbers and type(value.typed) is int) else str(value)
    return value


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
    lines = mark.buffer.splitlines()
    # After a key, a no-break space makes its line plain text, at which YAML stumbles only on the next.
    number = mark.line - 1 if mark.line and ":\xa0" in lines[mark.line - 1] else mark.line
    text = lines[number].rstrip("\0")
    return f"line {number + 1} ({text[:60]!r})"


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
