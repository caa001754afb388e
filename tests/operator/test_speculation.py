import json

import pytest

from tests.operator.test_objects import container, pod
from tests.operator.world import World

EAGLE = {"engineArgs": ["--speculative-config", '{"method": "eagle3", "model": "a/draft"}']}
CLAIM = {"persistentVolumeClaim": "models"}


def value(engine, flag):
    return engine["args"][engine["args"].index(flag) + 1]


def claims(spec):
    return [each["persistentVolumeClaim"] for each in spec["volumes"] if "persistentVolumeClaim" in each]


@pytest.mark.parametrize(
    ("before", "change", "roles"),
    [
        ({}, {"decode": EAGLE}, {"decode"}),
        ({"decode": EAGLE}, {"draftWeights": CLAIM}, {"decode"}),
        (EAGLE, {"draftWeights": CLAIM}, {"prefill", "decode"}),
        ({}, {"hiddenStates": {"layers": [1], "path": "/states"}}, {"prefill"}),
    ],
)
def test_only_the_roles_that_use_a_change_are_rolled(before, change, roles):
    world = World(**before).run(120).watch().set(**change).run()
    assert {role for role in ("prefill", "decode") if any(role in name for name in world.started)} == roles
    assert world.condition("RolledOut")[1] == "Complete"


def test_a_draft_is_mounted_beside_its_model_from_one_volume():
    spec = {"weights": CLAIM | {"subPath": "a"}, "draftWeights": CLAIM | {"subPath": "b"}, "decode": EAGLE}
    engine = container(**spec)
    assert json.loads(value(engine, "--speculative-config")) == {"method": "eagle3", "model": "/draft"}
    assert {"name": "weights", "mountPath": "/draft", "readOnly": True, "subPath": "b"} in engine[
        "volumeMounts"
    ]
    assert claims(pod(**spec)) == [{"claimName": "models", "readOnly": True}]
    assert "/draft" not in str(pod("prefill", **spec))


def test_prefill_may_write_states_to_the_claim_that_holds_its_weights_but_not_through_their_mount():
    spec = {"weights": CLAIM, "hiddenStates": CLAIM | {"layers": [0, 3], "path": "./$(a)"}}
    prefill = pod("prefill", **spec)
    (engine,) = prefill["containers"]
    assert value(engine, "--hidden-states-layers") == "0,3"
    assert value(engine, "--hidden-states-folder") == "/hidden-states/$$(a)"
    assert [mount for mount in engine["volumeMounts"] if mount["name"] == "weights"] == [
        {"name": "weights", "mountPath": "/models", "readOnly": True},
        {"name": "weights", "mountPath": "/hidden-states"},
    ]
    assert claims(prefill) == [{"claimName": "models"}]
    assert claims(pod(**spec)) == [{"claimName": "models", "readOnly": True}]
