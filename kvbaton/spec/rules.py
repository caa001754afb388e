"""Rules that are enforced twice: by pydantic, and by the API server at `kubectl apply`.

Each is an annotation. It checks the value that it stands on, and writes its twin into that value's schema.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, core_schema

VALIDATIONS = "x-kubernetes-validations"
INT_OR_STRING = "x-kubernetes-int-or-string"


@dataclass(frozen=True)
class Rule:
    """`cel` and `holds` say the same. A message about one piece of text reads on from that text."""

    message: str
    cel: str
    holds: Callable[[Any], object]

    def check(self, value: Any) -> Any:
        if not self.holds(value):
            raise ValueError(f"{value!r:.80} {self.message}" if isinstance(value, str) else self.message)
        return value

    def add_to(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        rules = [*schema.get(VALIDATIONS, ()), {"rule": self.cel, "message": self.message}]
        return schema | {VALIDATIONS: rules}

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return self.add_to(handler(core))


def shaped(pattern: str, message: str) -> Rule:
    """All of a text matches `pattern`, which must mean the same to Python and to RE2."""
    return Rule(message, f"self.matches(r'^({pattern})$')", re.compile(pattern).fullmatch)


class _Pattern(Rule):
    def add_to(self, schema: JsonSchemaValue) -> JsonSchemaValue:
        return schema | {INT_OR_STRING: True, "pattern": self.cel}


def number_or_shaped(pattern: str, message: str, hint: str) -> Rule:
    """Like `shaped`, for text that may also be typed as a whole number.

    Before Kubernetes 1.34, CEL prices such a value as 3 MB long, so no rule may scan a list of them. An
    OpenAPI pattern may. Its refusal quotes nothing but the pattern, which therefore opens with `hint`.
    """
    return _Pattern(message, f"^(?P<{hint.replace(' ', '_')}>{pattern})$", re.compile(pattern).fullmatch)


class InSchema:
    """Keywords for the API server alone, where a validator beside them does the same for pydantic."""

    def __init__(self, keywords: JsonSchemaValue) -> None:
        self._keywords = keywords

    def __get_pydantic_json_schema__(
        self, core: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return handler(core) | self._keywords
