"""`kvbaton serve` on machines with accelerators, which are stood in for by packages and listings."""

import os

import pytest

from kvbaton.cli import devices
from kvbaton.errors import KvbatonError
from kvbaton.spec.deployment import Spec

CUDA, ASCEND = devices.VISIBLE["cuda"], devices.VISIBLE["ascend"]


@pytest.fixture(autouse=True)
def _nothing_listed(monkeypatch):
    for name in (CUDA, ASCEND):
        monkeypatch.delenv(name, raising=False)


def dealt(accelerator, prefill=None, decode=None):
    spec = Spec.model_validate({"model": "a/b", "accelerator": accelerator})
    envs = devices.deal_devices(spec, {"prefill": prefill or {}, "decode": decode or {}})
    return [env.get(devices.VISIBLE.get(accelerator)) for env in envs]


def test_npus_are_counted_by_their_files_and_numbered_from_zero(tmp_path, monkeypatch):
    for name in ("davinci4", "davinci5", "davinci12", "davinci_manager"):
        (tmp_path / name).touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    assert devices.devices("ascend", {}) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("prefill", "decode", "expected"),
    [("4, 6,7", "4, 6,7", ["4", "6"]), ("3", "0,1", ["3", "0"]), ("0,0", "0,0", ["0", "0"])],
    ids=["one list", "a list for each role", "shared on purpose"],
)
def test_engines_take_only_the_devices_that_are_listed(prefill, decode, expected):
    assert dealt("cuda", {CUDA: prefill}, {CUDA: decode}) == expected


@pytest.mark.parametrize("listed", ["0", "", "-1"])
def test_too_few_devices_are_refused(monkeypatch, listed):
    monkeypatch.setenv(ASCEND, listed)
    with pytest.raises(KvbatonError, match=f"need 2 ascend devices, and {int(listed == '0')} are visible"):
        dealt("ascend")


@pytest.mark.parametrize(
    ("accelerator", "packages"),
    [("cuda", ["triton"]), pytest.param("ascend", ["torch_npu", "vllm_ascend"], marks=pytest.mark.slow)],
)
def test_serve_finds_the_accelerator_and_gives_each_engine_its_own_devices(
    kvbaton, stand_ins, model, accelerator, packages
):
    folder, variable = stand_ins.folder, devices.VISIBLE[accelerator]
    for name in packages:
        (folder / f"{name}.py").touch()
    (folder / "vllm-0.35.0.dist-info").mkdir()
    (folder / "vllm-0.35.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    (folder / "nvidia-smi").write_text(
        "#!/bin/sh\nfor n in 0 1 2 3 4; do echo GPU $n: H100; echo '  MIG 1g'; done"
    )
    (folder / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}", ASCEND: "0,1,2,3,4", **stand_ins.env()}

    kvbaton("serve", model, "--port", 0, "--prefill-tp", 3, "--decode", 2, **env).expect("^curl ")
    engines = stand_ins.started(3)
    assert sorted(engine["env"][variable] for engine in engines) == ["0,1,2", "3", "4"]
    assert all("--kv-cache-memory-bytes" not in engine["argv"] for engine in engines)  # the CPU's default
    refused = kvbaton("serve", model, "--port", 0, "--prefill-tp", 3, "--decode", 3, **env).error()
    assert f"need 6 {accelerator} devices, and 5 are visible, which leaves 0 for decode-2" in refused
