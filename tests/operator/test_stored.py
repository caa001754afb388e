"""What an earlier operator left in a cluster must mean the same to this one."""

from pathlib import Path

import yaml

from kvbaton.operator.plan import key
from tests.operator.world import World, args, labels

STORED = yaml.safe_load(Path(__file__).with_name("stored.yaml").read_text())


def test_stored_revisions_are_still_the_specs_own_and_need_no_new_probe():
    world = World(**STORED["spec"])
    world.objects = {key(record): record for record in STORED["records"]}
    world.run(100)
    assert (world.condition("RolledOut")[1], world.probes) == ("Complete", 0)
    leader = world.serving("decode")[0]
    assert labels(leader)["kvbaton.io/revision"] in {
        labels(each)["kvbaton.io/revision"] for each in STORED["records"]
    }
    # Defaults are not stored, so changing one would change these engines when they next start.
    expected = "--executor native --accelerator ascend --transport auto"
    assert expected in " ".join(args(leader))
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "16Gi"}} in leader["spec"]["volumes"]
