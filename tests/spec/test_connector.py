import json
import socket
from contextlib import ExitStack

import pytest

from kvbaton.cli.addresses import LOOPBACK, address_of, reserve_engine
from kvbaton.errors import KvbatonError
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Machine, launch

UPSTREAM = {"connector": "upstream"}


def launched(role, port=8100, **fields):
    """(the transfer config, the environment)."""
    spec = Spec.model_validate({"model": "a/b", **fields})
    plan = launch(spec, role, host=LOOPBACK, port=port, machine=Machine(8, 2, True))
    return json.loads(plan.argv[plan.argv.index("--kv-transfer-config") + 1]), plan.env


def test_on_cuda_upstream_is_vllms_own_class_with_a_port_of_the_engines():
    config, env = launched("prefill", accelerator="cuda", kvTransfer=UPSTREAM | {"transport": "tcp"})
    assert config == {
        "kv_connector": "MooncakeConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
        "kv_load_failure_policy": "fail",
    }
    assert (env["VLLM_MOONCAKE_BOOTSTRAP_PORT"], env["MC_FORCE_TCP"]) == ("8106", "1")


def test_on_ascend_both_roles_are_told_the_same_sizes():
    sizes = {"prefill": {"tensorParallel": 8, "dataParallel": 2}, "decode": {"tensorParallel": 4}}
    for role in sizes:
        config, _ = launched(role, accelerator="ascend", kvTransfer=UPSTREAM, **sizes)
        assert config["kv_connector"] == "MooncakeConnectorV1"
        assert config["kv_connector_extra_config"] == {
            "prefill": {"tp_size": 8, "dp_size": 2},
            "decode": {"tp_size": 4, "dp_size": 1},
        }


def test_on_ascend_decode_is_told_of_prefills_stages():
    config, _ = launched("decode", accelerator="ascend", kvTransfer=UPSTREAM, prefill={"pipelineParallel": 2})
    assert config["kv_connector_extra_config"]["prefill"]["pp_size"] == 2


@pytest.mark.parametrize(
    ("fields", "cure"),
    [
        ({"accelerator": "ascend", "decode": {"pipelineParallel": 2}}, "on prefill only"),
        ({"accelerator": "ascend", "decode": {"tensorParallel": 2}}, "--peer-tp"),
        ({"engineArgs": ["--disable_log_stats"]}, "remove --disable-log-stats"),
        ({"port": 65533}, "lower --port"),
    ],
)
def test_what_cannot_work_under_upstream_is_refused_before_an_engine_starts(fields, cure):
    launched("prefill", **fields)
    with pytest.raises(KvbatonError, match=cure):
        launched("prefill", kvTransfer=UPSTREAM, **fields)


def test_extra_connectors_come_after_ours_and_take_the_roles_side():
    extras = [{"name": "Pool", "config": {"size": 1}}, {"name": "Own", "module": "a.b", "kvRole": "kv_both"}]
    config, _ = launched("decode", decode={"extraConnectors": extras})
    ours, pool, own = config.pop("kv_connector_extra_config")["connectors"]
    assert config == {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "fail",
    }
    assert ours | {"kv_load_failure_policy": "fail"} == launched("decode")[0]
    assert pool == {
        "kv_connector": "Pool",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"size": 1},
    }
    assert (own["kv_connector_module_path"], own["kv_role"]) == ("a.b", "kv_both")
    assert launched("prefill", decode={"extraConnectors": extras}) == launched("prefill")


def test_an_engine_gets_a_port_whose_connectors_ports_are_free_too():
    with socket.create_server((LOOPBACK, 0)) as busy, ExitStack() as held:
        used, taken = address_of(busy)[1], set()
        draws = iter([range(used, used + 1), range(0)])
        port = address_of(reserve_engine(LOOPBACK, 0, lambda _: next(draws), taken, held))[1]
        assert taken == {port}
        with pytest.raises(KvbatonError, match=f"port {used} is in use"):
            reserve_engine(LOOPBACK, port, lambda _: range(used, used + 1), set(), held)
        with pytest.raises(KvbatonError, match=f"port {port} is wanted twice"):
            reserve_engine(LOOPBACK, 0, lambda _: range(port, port + 1), taken, held)
