"""Drafts and hidden states, which share vLLM's `--speculative-config`."""

import json

import pytest
from pydantic import ValidationError

from kvbaton.cli.local import without_cluster
from kvbaton.errors import KvbatonError
from kvbaton.spec.deployment import Spec
from kvbaton.spec.fit import check_fit
from kvbaton.spec.speculation import FLAG, speculation, with_draft_in
from tests.spec.test_launch import launched, values

STATES = {"layers": [4, 0], "path": "/states"}
NGRAM = [FLAG, '{"method": "ngram"}']


def folder_of(plan):
    config = json.loads(*values(plan, "--kv-transfer-config"))
    return config["kv_connector_extra_config"].get("hidden_states_folder")


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([FLAG, '{"method": "eagle", "model": "a/b"}'], {"method": "eagle", "model": "/draft"}),
        (["-sc.method=dspark"], {"method": "dspark", "model": "/draft"}),
        (["--spec-method", "mtp", "--spec-model=a/b"], {"method": "mtp", "model": "/draft"}),
        (NGRAM, {"method": "ngram"}),
        (["-sc.method=eagle", FLAG, "None"], {}),
        ([FLAG, "{broken"], {}),
    ],
)
def test_a_folder_takes_the_place_of_a_drafts_name_however_that_is_given(args, expected):
    flags = with_draft_in("/draft", args)
    assert speculation(flags) == expected
    assert not (FLAG in flags and "--spec-model" in flags), "vLLM refuses a model that is named both ways"


@pytest.mark.parametrize("args", [[], NGRAM, ["-sc.model=a/eagle3"]])
def test_draft_weights_need_a_method_that_uses_them(args):
    with pytest.raises(ValidationError, match="no engine has a draft"):
        Spec.model_validate({"model": "a/b", "draftWeights": {"hostPath": "/a"}, "engineArgs": args})


def test_prefill_alone_extracts_and_decode_may_still_speculate():
    fields = {"hiddenStates": STATES, "engineArgs": NGRAM, "prefill": {"engineArgs": [FLAG, "None"]}}
    prefill, decode = launched("prefill", **fields), launched("decode", **fields)
    assert speculation(prefill.argv) == {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": [0, 4]}},
    }
    assert speculation(decode.argv) == {"method": "ngram"}
    assert (folder_of(prefill), folder_of(decode)) == ("/states", None)


@pytest.mark.parametrize("args", [NGRAM, ["--spec-method", "mtp"]])
def test_prefill_cannot_both_extract_and_speculate(args):
    with pytest.raises(KvbatonError, match="to decode alone"):
        launched(hiddenStates=STATES, engineArgs=args)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_extraction_by_hand_is_pointed_to_the_field(role):
    with pytest.raises(KvbatonError, match="set hiddenStates"):
        launched(role, engineArgs=["-sc.method=extract_hidden_states"])


def test_a_layer_beyond_the_last_is_refused_with_the_range():
    spec = Spec.model_validate({"model": "a/b", "hiddenStates": STATES})
    check_fit(spec, "prefill", {"num_hidden_layers": 4})
    with pytest.raises(KvbatonError, match=r"has 4, .* from 0 \(the embeddings\) to 3 "):
        check_fit(spec, "prefill", {"text_config": {"num_hidden_layers": 3}})


def test_a_relative_folder_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = Spec.model_validate({"model": "a/b", "hiddenStates": STATES | {"path": "./a b"}})
    assert without_cluster(spec).hidden_states.path == str(tmp_path / "a b")
