from pathlib import Path

import pytest

from kvbaton.spec.crd import schema_of
from kvbaton.spec.deployment import Spec
from kvbaton.spec.manifest import parse_manifest, parse_resource
from kvbaton.spec.status import Status
from scripts.generate import files

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.yaml"))


def test_the_generated_files_are_current():
    stale = [path.name for path, text in files().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run `make generate`"


def undescribed(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")


def test_every_field_has_a_description():
    assert [*undescribed(schema_of(Spec), "spec"), *undescribed(schema_of(Status), "status")] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_means_the_same_here_and_on_a_cluster(example):
    spec = parse_manifest(example.read_bytes())
    assert spec == parse_resource(example.read_bytes()).spec
    assert spec.accelerator == "cpu" or "This has not run on" in example.read_text()
    assert spec.accelerator


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [("qwen3-235b", (1, 2, 8), (1, 8, 4)), ("deepseek-v3.1", (2, 2, 8), (1, 32, 1))],
)
def test_the_ascend_recipes_fill_whole_nodes(name, prefill, decode):
    spec = parse_manifest(EXAMPLES[0].with_name(f"ascend-{name}.yaml").read_bytes())
    for role, sizes in (("prefill", prefill), ("decode", decode)):
        workers = spec.workers(role)
        assert (workers.replicas, workers.data_parallel, workers.tensor_parallel) == sizes
        assert spec.ranks_per_node(role) == spec.ascend.devices_per_node == 16
