"""`kvbaton calibrate`, and how `serve` and `decode` come by their scales."""

import json
import shlex
import signal

import pytest

from kvbaton.calibration import windows
from kvbaton.spec.cache import SCALES_VARIABLE
from tests.calibration.checkpoints import make, saved, weights
from tests.cli.commands import eventually
from tests.spec.verdicts import resource


def scales_of(engines):
    return [engine["env"].get(SCALES_VARIABLE) or None for engine in engines]


@pytest.mark.slow
def test_scales_from_a_users_text_reach_decode_alone(kvbaton, stand_ins, tiny, tmp_path):
    records = ({"text" if isinstance(each, str) else "messages": each} for each in windows.built_in())
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, records)))
    output = tmp_path / "it's [red]a $file"
    run = kvbaton(
        "calibrate", tiny("two-heads"), "--text", tmp_path / "own.jsonl", "--tokens", 2000, "-o", output
    )
    assert run.process.wait(180) == 0, run.err
    assert "Measuring: " in run.err
    run.expect(r"^layer +K clipped +K error +V clipped +V error\n( +\d( +\d+\.\d+%){4}\n){3}Wrote")

    kvbaton(*shlex.split(run.out.splitlines()[-1])[1:], "--port", 0, **stand_ins.env()).expect("^Serving")
    assert scales_of(stand_ins.started()) == [str(output), None]


@pytest.mark.slow
def test_the_report_comes_as_json_alone(kvbaton, tiny, tmp_path):
    run = kvbaton("calibrate", tiny("two-heads"), "--tokens", 2000, "-o", tmp_path / "scales", "--json")
    assert run.process.wait(180) == 0, run.err
    report = json.loads(run.out)
    assert report["output"] == str(tmp_path / "scales")
    assert 0 < report["held_out_tokens"] < report["measured_tokens"] <= 2000
    assert [(each["layer"], each["plane"]) for each in report["planes"]] == [
        (layer, plane) for layer in range(3) for plane in "KV"
    ]
    assert all(0 <= each["clipped"] < 0.01 and 0 < each["error"] < 0.1 for each in report["planes"])


@pytest.mark.slow
def test_scales_for_other_weights_start_no_engine(kvbaton, stand_ins, tmp_path):
    path = saved(tmp_path / "scales", make(tmp_path / "other", weights(1)))
    fields = {"kvCache": "c8", "kvScales": {"hostPath": str(tmp_path), "path": path.name}}
    (tmp_path / "a.yaml").write_text(resource({"model": str(make(tmp_path / "model")), "decode": fields}))
    run = kvbaton("decode", "-f", tmp_path / "a.yaml", "--port", 0, **stand_ins.env())
    assert f"{path}: layer 0's scales were measured on other weights" in run.error()
    assert not stand_ins.started()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("decode {} --port 0 --decode-kv-cache c8", "has no scales of its own: write some with"),
        ("prefill {} --port 0 --decode-kv-cache c8", "give that flag to `kvbaton decode`"),
        ("serve {} --decode-kv-cache c8 --codec none", "error: decode.kvCache c8 needs kvTransfer.codec c8"),
        ("calibrate {} -o {}/scales", "would lie among a model's weights"),
        ("calibrate {} -o {}/../notes", "exists and is no scale file"),
    ],
)
def test_a_mistake_is_refused_before_any_work(kvbaton, stand_ins, tmp_path, words, message):
    model = make(tmp_path / "model")
    (tmp_path / "notes").write_text("Keep me")
    assert message in kvbaton(*words.replace("{}", str(model)).split(), **stand_ins.env()).error()
    assert not stand_ins.started()


@pytest.mark.slow
def test_serve_calibrates_once_though_it_is_interrupted_or_started_twice(kvbaton, stand_ins, tiny, tmp_path):
    def serve(*words):
        words = words or (tiny("two-heads"), "--decode-kv-cache", "c8")
        return kvbaton(
            "serve", *words, "--port", 0, **stand_ins.env(), HF_ASSETS_CACHE=str(tmp_path / "kept")
        )

    for ending, status in ((signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)):
        run = serve()
        eventually(lambda run=run: "Calibrating" in run.err)
        run.process.send_signal(ending)
        assert run.process.wait(30) == status
        eventually(lambda run=run: not run.processes(), 30)
        assert "Traceback" not in run.err
    assert not list(tmp_path.glob("kept/**/*.safetensors"))

    # A claim is a cluster's, so the second one needs scales of this machine too.
    fields = {"kvCache": "c8", "kvScales": {"persistentVolumeClaim": "a", "path": "b"}}
    (tmp_path / "a.yaml").write_text(resource({"model": tiny("two-heads"), "decode": fields}))
    both = [serve(), serve("-f", tmp_path / "a.yaml")]
    for run in both:
        run.expect("^Serving", 240)
    assert sorted("Calibrating" in run.err for run in both) == [False, True]
    (kept,) = tmp_path.glob("kept/**/*.safetensors")
    assert scales_of(stand_ins.started()) == [str(kept), str(kept), None, None]
