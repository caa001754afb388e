import json
from dataclasses import replace

import pytest
from pydantic import ValidationError

from kvbaton.errors import KvbatonError
from kvbaton.spec.cache import Checkpoint, cache_dtype, check_cache
from kvbaton.spec.deployment import Spec
from kvbaton.spec.devices import with_device_flags
from kvbaton.spec.flags import flag_value, is_switched_off
from kvbaton.spec.launch import Machine, launch

LAPTOP = Machine(cores=8, ranks=2, native_bf16=True)


def launched(role="prefill", *, host="127.0.0.1", machine=LAPTOP, **fields):
    return launch(
        Spec.model_validate({"model": "a/b", **fields}), role, host=host, port=8100, machine=machine
    )


def values(plan, flag):
    return [plan.argv[index + 1] for index, arg in enumerate(plan.argv) if arg == flag]


@pytest.mark.parametrize(
    ("role", "connector", "kv_role", "size"),
    [("prefill", "PrefillConnector", "kv_producer", "3"), ("decode", "DecodeConnector", "kv_consumer", "1")],
)
def test_each_role_gets_its_own_connector_and_size(role, connector, kv_role, size):
    plan = launched(role, prefill={"tensorParallel": 3}, kvTransfer={"transport": "rdma"})
    assert values(plan, "--tensor-parallel-size") == [size]
    assert json.loads(*values(plan, "--kv-transfer-config")) == {
        "kv_connector": connector,
        "kv_connector_module_path": f"kvbaton.{role}_worker.connector",
        "kv_role": kv_role,
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {"transport": "rdma"},
    }
    assert plan.env.get("VLLM_ENABLE_V1_MULTIPROCESSING") == ("0" if size == "1" else None)


@pytest.mark.parametrize(("native", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_the_dtype_is_one_that_the_cpu_runs_well(native, dtype):
    assert values(launched(machine=replace(LAPTOP, native_bf16=native)), "--dtype") == [dtype]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (["--dtype", "half"], "bfloat16"),
        (["--dtype=half"], "bfloat16"),
        (["--max_model_len", "64"], "auto"),
        (["--served-model", "x", "y"], "--served-model-name"),
        (["--no-enforce-eager"], "--enforce-eager"),
        (["--no_enable_prompt_tokens_details"], "--enable-prompt-tokens-details"),
        (["--kv-cache-memory", "1G"], "--kv-cache-memory-bytes"),
        (["--gpu-memory-utilization", "0.2"], "--kv-cache-memory-bytes"),
    ],
)
def test_a_users_flag_replaces_our_default_however_it_is_spelled(theirs, ours):
    assert ours in launched().argv
    plan = launched(engineArgs=theirs)
    assert ours not in plan.argv
    assert list(plan.argv[-len(theirs) :]) == theirs


@pytest.mark.parametrize(
    ("theirs", "disabled"),
    [([], "1"), (["--no-enforce-eager"], "0"), (["--no-enforce-eager", "--enforce_eager"], "1")],
)
def test_an_eager_engine_compiles_nothing(theirs, disabled):
    assert launched(engineArgs=theirs).env["TORCH_COMPILE_DISABLE"] == disabled


def test_a_roles_flags_follow_the_shared_ones_and_stay_with_that_role():
    fields = {"engineArgs": ["--seed", 1], "decode": {"engineArgs": ["--seed", 2]}}
    assert values(launched("decode", **fields), "--seed") == ["1", "2"]
    assert values(launched("prefill", **fields), "--seed") == ["1"]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_deterministic_asks_both_roles_for_batch_invariance_and_keeps_only_prefills_prefix_cache(role):
    plan = launched(role, deterministic=True, engineArgs=["--enable-prefix-caching"])
    assert plan.env["VLLM_BATCH_INVARIANT"] == "1"
    assert is_switched_off(plan.argv, "--enable-prefix-caching") == (role == "decode")
    assert "VLLM_BATCH_INVARIANT" not in launched(role).env


def test_a_users_middleware_joins_ours():
    plan = launched(engineArgs=["--middleware", "theirs.Audit"])
    assert values(plan, "--middleware") == ["kvbaton.engine.routes.WorkerRoutes", "theirs.Audit"]


@pytest.mark.parametrize(
    ("flag", "cure"),
    [
        ("-tp", "tensorParallel"),
        ("-tp=2", "tensorParallel"),
        ("--tensor_parallel_size=2", "tensorParallel"),
        ("--tensor-parallel", "tensorParallel"),
        ("-dp", "dataParallel"),
        ("--pipeline-parallel-size", "pipelineParallel"),
        ("--kv-transfer-config.kv_role", "kvTransfer"),
        ("--model", "MODEL"),
        ("--port=1", "before the `--`"),
        ("--api-key", "lock the router out"),
        ("--config", "engineArgs"),
    ],
)
def test_a_flag_that_we_own_is_refused_with_what_to_use(flag, cure):
    with pytest.raises(ValidationError, match=cure):
        launched(engineArgs=[flag, "2"])


@pytest.mark.parametrize("flag", ["--model-impl", "--config-format", "--kv-cache-dtype", "-cc.mode=0", "-O3"])
def test_flags_that_only_resemble_ours_pass(flag):
    assert flag in launched(engineArgs=[flag]).argv


@pytest.mark.parametrize(
    ("cores", "ranks", "settings", "threads", "shared"),
    [
        (8, 2, {}, "4", False),
        (2, 2, {}, "1", False),
        (2, 4, {}, "1", True),
        (8, 2, {"OMP_NUM_THREADS": "2"}, "2", False),
        (8, 2, {"OMP_NUM_THREADS": "8"}, "8", True),
    ],
)
def test_ranks_share_out_the_cores_and_stop_spinning_when_short(cores, ranks, settings, threads, shared):
    env = launched(machine=Machine(cores, ranks, True, settings)).env
    assert (env["OMP_NUM_THREADS"], env["KVBATON_SHARED_CORES"] == "1") == (threads, shared)


def test_a_thread_count_that_is_no_number_is_refused():
    with pytest.raises(KvbatonError, match="OMP_NUM_THREADS is 'all'"):
        launched(machine=replace(LAPTOP, settings={"OMP_NUM_THREADS": "all"}))


def test_a_worker_advertises_the_address_that_peers_can_dial():
    assert (
        launched(host="0.0.0.0", machine=replace(LAPTOP, address="192.0.2.7")).env["VLLM_HOST_IP"]
        == "192.0.2.7"
    )
    assert launched(host="127.0.0.1").env["VLLM_HOST_IP"] == "127.0.0.1"


@pytest.mark.parametrize(("executor", "backend"), [("native", "ray"), ("ray", "mp")])
def test_a_backend_that_contradicts_the_executor_is_refused(executor, backend):
    with pytest.raises(KvbatonError, match=r"choose by prefill\.executor"):
        launched(prefill={"executor": executor, "engineArgs": ["--distributed_executor_backend", backend]})


@pytest.mark.parametrize("connector", ["kvbaton", "upstream"])
def test_an_ascend_engine_that_must_run_whole_requests_has_no_connector(connector):
    fields = {"router": {"split": "never"}, "kvTransfer": {"connector": connector}}
    assert values(launched("decode", accelerator="ascend", **fields), "--kv-transfer-config") == []
    assert values(launched("decode", accelerator="cuda", **fields), "--kv-transfer-config") != []
    with pytest.raises(KvbatonError, match=r"remove decode\.extraConnectors"):
        launched("decode", accelerator="ascend", decode={"extraConnectors": [{"name": "Pool"}]}, **fields)


def test_mla_keeps_a_float_cache_on_an_ascend_engine_that_runs_whole_requests():
    latent = Checkpoint("latent", c8=True, quantization="ascend")
    fields = {"model": "a/b", "accelerator": "ascend", "router": {"split": "never"}}
    assert cache_dtype(Spec.model_validate(fields | {"router": {}}), "decode", latent) == "int8"
    assert cache_dtype(Spec.model_validate(fields), "decode", latent) is None
    with pytest.raises(KvbatonError, match="needs a prefill engine"):
        check_cache(Spec.model_validate(fields | {"decode": {"kvCache": "c8"}}), latent)


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ([], {"scheduler_config": {"recompute_scheduler_enable": True}}),
        (
            ['--additional-config={"a": "b.c"}', "--additional-config.scheduler_config.d", "1"],
            {"a": "b.c", "scheduler_config": {"d": 1, "recompute_scheduler_enable": True}},
        ),
        (["--additional-config", '{"recompute_scheduler_enable": 0}'], {"recompute_scheduler_enable": 0}),
        (["--scheduler-cls", "mine.Scheduler"], None),
    ],
)
def test_decode_on_ascend_gets_the_recompute_scheduler_unless_the_user_has_chosen(theirs, expected):
    spec = Spec.model_validate({"model": "a/b", "accelerator": "ascend", "engineArgs": theirs})
    assert with_device_flags(spec, "prefill") == spec.args_of("prefill")
    flags = with_device_flags(spec, "decode")
    assert json.loads(flag_value(flags, "--additional-config") or "null") == expected
