"""Writes the files that are derived from the code. Run it by `make generate`."""

import json
from pathlib import Path

import yaml

from kvbaton.spec.crd import definition
from kvbaton.spec.rules import VALIDATIONS
from scripts import commands, dashboard, metrics
from scripts.reference import page

ROOT = Path(__file__).parents[1]
NOTICE = "Generated from kvbaton/spec by `make generate`. Do not edit."
FROM_CODE = "Generated from the code by `make generate`. Do not edit."


def files():
    """Each path, with the text that it should hold."""
    crd = definition()
    text = yaml.safe_dump(_with_shared_rules(crd, {}), sort_keys=False, width=110)
    reference = page(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"])
    return {
        ROOT / "charts/kvbaton/files/crd.yaml": f"# {NOTICE}\n{text}",
        ROOT / "docs/fields.md": f"<!-- {NOTICE} -->\n\n{reference}",
        ROOT / "docs/commands.md": f"<!-- {FROM_CODE} -->\n\n{commands.page()}",
        ROOT / "docs/metrics.md": f"<!-- {FROM_CODE} -->\n\n{metrics.page()}",
        ROOT / "charts/kvbaton/files/dashboard.json": dashboard.dashboard(),
    }


def _with_shared_rules(value, seen):
    """A copy in which equal lists of rules are one object, so that YAML writes each of them once."""
    if isinstance(value, list):
        return [_with_shared_rules(item, seen) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _with_shared_rules(item, seen) for key, item in value.items()}
    if VALIDATIONS in copy:
        copy[VALIDATIONS] = seen.setdefault(json.dumps(copy[VALIDATIONS]), copy[VALIDATIONS])
    return copy


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
