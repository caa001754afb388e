"""The field reference, as Markdown, from the CRD's own schema."""

import json
import re

from kvbaton.spec.pods import OWN_VARIABLES
from kvbaton.spec.rules import INT_OR_STRING, VALIDATIONS

_ROLES = "prefill, decode"
_NESTED = ("spec", "weights", "decode.kvScales", "autoscaling")

# The schema words these as refusals of one value, or has them on the fields themselves.
_SPEC_RULES = [
    {"message": message}
    for message in (
        "on a cluster, an Ascend pod's share of its engine's ranks must fit one node",
        "context parallelism, in any engineArgs, needs kvTransfer.connector upstream",
        "engineArgs start with a flag, and hold none that [kvbaton owns](configuration.md#vllms-flags)",
        f"env names each variable once, with value or valueFrom, and none of {', '.join(OWN_VARIABLES)}",
        "draftWeights needs a --speculative-config whose method runs on weights (shown in the conditions)",
        "a podTemplate holds only metadata and spec",
    )
]

_OPENING = """\
# Fields of a ModelDeployment

`kubectl explain modeldeployment.spec` gives the same descriptions, and `mdep` is the kind's short name. Only
`model` is required. `kubectl scale mdep/NAME --replicas N` sets `decode.replicas`.
[Configuration](configuration.md) says how files are read and flags merge. [Examples](../examples) are whole.

`kubectl apply` refuses what breaks a limit or a rule on this page, and names the field. What depends on the
model, such as its attention heads against `tensorParallel`, shows in the conditions.

A quantity, or "text or integer", takes `4096` unquoted. Quote all else that YAML would read as a number or a
boolean, such as `"0.9"`, `"true"` and `"0123"`. Unquoted, a cluster refuses the first two and stores the
third as 83.
"""


def page(root):
    """`root` is the schema of the whole resource."""
    spec, status = root["properties"]["spec"], root["properties"]["status"]
    fields = spec["properties"]
    sections = ("prefill", "decode", "kvTransfer", "router", "weights", "draftWeights", "hiddenStates")
    sections += ("autoscaling", "tracing", "network", "ascend", "scheduling")
    summed_up = re.compile("NPUs of an|context parallelism")
    shared = [rule for rule in spec[VALIDATIONS] if not summed_up.search(rule["message"])]
    decode_only = fields["decode"]["properties"].keys() - fields["prefill"]["properties"].keys()
    connectors = fields["decode"]["properties"]["extraConnectors"]
    plain = {name: field for name, field in fields.items() if name not in sections}
    return "\n".join(
        [
            _OPENING,
            _section("spec", spec | {"properties": plain, VALIDATIONS: _SPEC_RULES + shared}),
            _section(_ROLES, fields["decode"] | {"description": "The engines of each role."}, decode_only),
            _section("extraConnectors[]", connectors["items"] | {"description": connectors["description"]}),
            _section("decode.kvScales", fields["decode"]["properties"]["kvScales"]),
            *(_section(name, fields[name]) for name in sections[2:]),
            _status(status),
        ]
    )


def _section(title, schema, decode_only=()):
    rows = ["| Field | Type | Default | Meaning |", "|---|---|---|---|"]
    # A role's env and resources are shaped like the shared ones, and the router's too.
    for path, field, required in _walk(schema, nested=title in _NESTED):
        default = "required" if required else _value(field["default"]) if "default" in field else ""
        meaning = field["description"] + (" Decode only." if path in decode_only else "")
        rows.append(f"| `{path}` | {_type(field)} | {default} | {meaning} |")
    rules = [f"- {rule['message']}" for rule in schema.get(VALIDATIONS, ())]
    refusals = ["Rules:", "", *rules, ""] if rules else []
    return "\n".join([f"## {title}", "", schema["description"], "", *rows, "", *refusals])


def _status(schema):
    fields = {name: field for name, field in schema["properties"].items() if name != "prefill"}
    fields["decode"] = fields["decode"] | {
        "description": "The decode engines. `prefill` has the same fields."
    }
    rows = [
        f"| `{path}` | {_type(field)} | {field['description']} |"
        for path, field, _ in _walk({"properties": fields}, nested=True)
    ]
    head = ["## status", "", schema["description"], "", "| Field | Type | Meaning |", "|---|---|---|"]
    return "\n".join([*head, *rows, ""])


def _walk(schema, *, nested, above=""):
    for name, field in schema.get("properties", {}).items():
        yield above + name, field, name in schema.get("required", ())
        if nested:
            inner, mark = (field["items"], "[].") if "items" in field else (field, ".")
            yield from _walk(inner, nested=True, above=above + name + mark)


def _type(field):
    if "enum" in field:
        return ", ".join(map(_value, field["enum"]))
    if "items" in field:
        most = f" of up to {field['maxItems']}" if "maxItems" in field else ""
        return f"list{most}" + ("" if "properties" in field["items"] else f", each {_type(field['items'])}")
    length = f", up to {field['maxLength']:,} characters" if "maxLength" in field else ""
    if field.get(INT_OR_STRING):
        return "quantity" if "minimum" in field else f"text or integer{length}"
    if "minimum" in field:
        return f"{field['minimum']} to {field['maximum']:,}"
    if field.get("additionalProperties", {}).get(INT_OR_STRING):
        return f"map of up to {field['maxProperties']} quantities"
    return f"text{length}" if field["type"] == "string" else field["type"]


def _value(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
