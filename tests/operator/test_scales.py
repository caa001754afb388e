import pytest

from tests.operator.test_objects import container, pod
from tests.operator.world import World


def c8(**scales):
    return {"kvCache": "c8", "kvScales": {"path": "a/$(b).safetensors", **scales}}


@pytest.mark.parametrize("decode", [{"kvCache": "c8"}, c8(hostPath="/data")])
def test_a_c8_cache_rolls_decode_alone(decode):
    world = World(accelerator="ascend").run()
    world.watch()
    before = world.pods("prefill")
    assert "--decode-kv-cache" not in container(accelerator="ascend")["args"]
    world.set(decode=decode).run()
    assert world.started
    assert all("decode" in name for name in world.started)
    assert world.pods("prefill") == before


@pytest.mark.parametrize(
    ("weights", "place", "volume"),
    [
        ({}, {"hostPath": "/data"}, "scales"),
        ({"persistentVolumeClaim": "models"}, {"persistentVolumeClaim": "other"}, "scales"),
        ({"persistentVolumeClaim": "models", "subPath": "a"}, {"persistentVolumeClaim": "models"}, "weights"),
    ],
)
def test_decode_mounts_the_scales_and_lists_no_claim_twice(weights, place, volume):
    spec = {"accelerator": "cpu", "weights": weights, "decode": c8(**place)}
    engine, volumes = container(**spec), {each.pop("name"): each for each in pod(**spec)["volumes"]}
    flags = "--decode-kv-cache c8 --decode-kv-scales /scales/a/$$(b).safetensors"
    assert flags in " ".join(engine["args"][: engine["args"].index("--")])
    assert {"name": volume, "mountPath": "/scales", "readOnly": True} in engine["volumeMounts"]
    ((kind, name),) = place.items()
    assert [name in each.get(kind, {}).values() for each in volumes.values()].count(True) == 1
    assert name in volumes[volume][kind].values()
    assert "scales" not in str(pod("prefill", **spec))


def test_a_path_alone_is_passed_on_as_it_is():
    engine = container(accelerator="cpu", decode={"kvCache": "c8", "kvScales": {"path": "/etc/scales"}})
    assert engine["args"][engine["args"].index("--decode-kv-scales") + 1] == "/etc/scales"
    assert "scales" not in str(engine["volumeMounts"])
