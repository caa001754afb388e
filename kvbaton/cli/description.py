"""The spec that a command line describes: by a file, or by flags, but never by both."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from kvbaton.errors import KvbatonError
from kvbaton.spec.deployment import Spec
from kvbaton.spec.faults import explain
from kvbaton.spec.manifest import MAX_BYTES, parse_manifest

T = TypeVar("T")


def described(file: Path | None, words: Sequence[str], fields: Mapping[str, object]) -> Spec:
    """`words` are the model and vLLM's flags. `fields` maps a spec path to its flag's value, or None."""
    given = {path: value for path, value in fields.items() if value is not None}
    has_model = bool(words) and not words[0].startswith("-")
    if file is not None:
        if words or given:
            field = next(iter(given)) if given else "model" if has_model else "engineArgs"
            raise KvbatonError(f"-f describes the whole deployment: set spec.{field} in {file}, or drop -f")
        return read(file, parse_manifest)
    if not has_model:
        raise KvbatonError("no model given: name one, such as HuggingFaceTB/SmolLM2-135M-Instruct, or use -f")

    spec: dict[str, Any] = {"model": words[0], "engineArgs": words[1:]}
    for path, value in given.items():
        section, _, name = path.rpartition(".")
        (spec.setdefault(section, {}) if section else spec)[name] = value
    try:
        return Spec.model_validate(spec)
    except ValidationError as error:
        raise KvbatonError(explain(error, Spec).removeprefix("engineArgs: ")) from None


def read(file: Path, parse: Callable[[bytes], T]) -> T:
    try:
        with file.open("rb") as stream:
            return parse(stream.read(MAX_BYTES + 1))
    except OSError as error:
        raise KvbatonError(f"cannot read {file} ({error.strerror}): give -f a YAML file") from None
    except KvbatonError as error:
        raise KvbatonError(f"{file}: {error}") from None
