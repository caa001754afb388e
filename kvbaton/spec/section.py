"""What all parts of the resource have in common."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel
from pydantic.json_schema import JsonSchemaValue

from kvbaton.spec.rules import Rule


def _publish_rules(schema: JsonSchemaValue, section: "type[Section]") -> None:
    for rule in section.rules:
        schema |= rule.add_to(schema)


class Section(BaseModel):
    """Fields are written in camelCase, and an unknown one is an error."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        json_schema_extra=_publish_rules,
    )

    rules: ClassVar[tuple[Rule, ...]] = ()  # those that span several fields

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, value: Any) -> Any:
        """As in Kubernetes. It is what remains when all the lines under a key are commented out."""
        if not isinstance(value, dict):
            return value
        known = {field.alias for field in cls.model_fields.values()}
        return {key: item for key, item in value.items() if item is not None or key not in known}

    @model_validator(mode="after")
    def _keeps_its_rules(self) -> Self:
        for rule in self.rules:
            rule.check(self)
        return self
