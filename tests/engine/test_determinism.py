"""The refusal of reproducible serving. The mode itself needs an accelerator: see `tests/device`."""

import sys
from types import SimpleNamespace

import pytest

from kvbaton.engine import determinism
from kvbaton.errors import KvbatonError
from tests.cli.conftest import kvbaton  # noqa: F401


def layer(name, declares):
    members = {"get_name": lambda: name.upper(), "supports_batch_invariance": lambda: declares}
    return SimpleNamespace(get_attn_backend=lambda: type(name, (), members))


def check(layers):
    determinism.check(SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context=layers)))


@pytest.fixture
def on(monkeypatch):
    monkeypatch.setenv(determinism.VARIABLE, "1")


def test_one_layer_among_many_stops_the_worker_but_only_in_that_mode(monkeypatch):
    layers = {"0.attn": layer("Flash", True), "0.experts": object()}
    mixed = layers | {"1.indexer": layer("Own", False)}
    check(mixed)
    monkeypatch.setenv(determinism.VARIABLE, "1")
    check(layers)
    with pytest.raises(KvbatonError, match=r"1\.indexer runs on the attention backend OWN \(Own\)"):
        check(mixed)


def test_vllms_own_refusal_gets_the_layers_name(on):
    def refuse():
        raise RuntimeError("VLLM batch_invariant mode is not supported for GDN_ATTN.")

    with pytest.raises(KvbatonError, match=r"0\.linear_attn .*GDN_ATTN"):
        check({"0.linear_attn": SimpleNamespace(get_attn_backend=refuse)})


def test_ascends_word_is_not_taken_without_its_operators(on, monkeypatch):
    module = SimpleNamespace(HAS_TRITON=True, HAS_ASCENDC_BATCH_INVARIANT=False)
    monkeypatch.setitem(sys.modules, "vllm_ascend.batch_invariant", module)
    check({"0.attn": layer("Ascend", True)})
    module.HAS_TRITON = False
    with pytest.raises(KvbatonError, match="no batch-invariant operators"):
        check({"0.attn": layer("Ascend", True)})


@pytest.mark.slow
@pytest.mark.engine(turn=100)
@pytest.mark.parametrize(
    ("role", "flags", "backend"),
    [("prefill", ["--tp", 2], "CPUAttentionBackend"), ("decode", ["--decode-kv-scales"], "C8Backend")],
)
def test_a_real_worker_on_a_cpu_stops_and_names_layer_and_backend(kvbaton, tiny, pool, role, flags, backend):  # noqa: F811
    pool.empty()
    model = tiny("two-heads")
    if role == "decode":
        scales = f"{model}.scales.safetensors"
        assert kvbaton("calibrate", model, "--tokens", 1024, "-o", scales).process.wait(300) == 0
        flags = [*flags, scales]
    line = kvbaton(role, model, "--port", 0, "--deterministic", *flags).error(300)
    assert f"model.layers.0.self_attn.attn runs on the attention backend CPU_ATTN ({backend})" in line
