"""The CustomResourceDefinition, derived from the same models that read the file."""

from typing import Any

from pydantic import BaseModel

from kvbaton.spec.combinations import CLUSTER_RULES
from kvbaton.spec.deployment import GROUP, KIND, PLURAL, VERSION, Spec
from kvbaton.spec.rules import INT_OR_STRING
from kvbaton.spec.status import Status

Schema = dict[str, Any]

_READY = '.status.conditions[?(@.type=="Ready")]'
# Name, type, path, and whether it shows only under `-o wide`.
_COLUMNS = (
    ("Ready", "string", f"{_READY}.status", False),
    ("Prefill", "string", ".status.prefill.summary", False),
    ("Decode", "string", ".status.decode.summary", False),
    ("Reason", "string", f"{_READY}.reason", False),
    ("Autoscaling", "string", '.status.conditions[?(@.type=="Autoscaling")].reason', False),
    ("Age", "date", ".metadata.creationTimestamp", False),
    ("Model", "string", ".spec.model", True),
    ("Transport", "string", ".status.transfer.transport", True),
    ("URL", "string", ".status.url", True),
)


def definition() -> Schema:
    spec = schema_of(Spec)
    for rule in CLUSTER_RULES:
        spec = rule.add_to(spec)
    root = {
        "description": "A language model, served with prefill and decode on separate vLLM engines.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "spec": spec | {"description": "What to serve, and on what."},
            "status": schema_of(Status) | {"description": "What the operator last saw."},
        },
    }
    scale = {
        "specReplicasPath": ".spec.decode.replicas",
        "statusReplicasPath": ".status.decode.replicas",
        "labelSelectorPath": ".status.decode.selector",
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, "scale": scale},
        "additionalPrinterColumns": [
            {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})
            for name, kind, path, wide in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": root},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["mdep"]},
            "versions": [version],
        },
    }


def schema_of(model: type[BaseModel]) -> Schema:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs"))


def _structural(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Kubernetes wants one type for each field and no references, and says "absent" for "null"."""
    schema = dict(schema)
    if "anyOf" in schema:
        (present,) = [choice for choice in schema.pop("anyOf") if choice != {"type": "null"}]
        schema = present | schema
    if "$ref" in schema:
        schema = definitions[schema.pop("$ref").rpartition("/")[2]] | schema
    schema.pop("title", None)

    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if schema.get(INT_OR_STRING):
        del schema["type"]
        schema["anyOf"] = [{"type": "integer"}, {"type": "string"}]
    if (default := _without_empties(schema.pop("default", None))) is not None:
        schema["default"] = default

    match schema.pop("additionalProperties", False):
        case True:
            schema["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            schema["additionalProperties"] = _structural(values, definitions)
    if "items" in schema:
        schema["items"] = _structural(schema["items"], definitions)
    if fields := schema.pop("properties", None):
        schema["properties"] = {name: _structural(field, definitions) for name, field in fields.items()}
    return {key: schema[key] for key in ("description", "type") if key in schema} | schema


def _without_empties(default: Any) -> Any:
    """An empty default means what an absent field does, and would only clutter the stored resource."""
    if isinstance(default, dict):
        fields = {name: _without_empties(value) for name, value in default.items()}
        default = {name: value for name, value in fields.items() if value is not None}
    return None if default in ({}, []) else default
