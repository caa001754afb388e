"""Users' flags, against vLLM's own parser."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.spec import context
from kvbaton.spec.deployment import Spec
from kvbaton.spec.manifest import parse_manifest
from kvbaton.spec.merge import merge_json_flags
from kvbaton.spec.owned import OWNED
from tests.spec.verdicts import OWNED_FLAGS

FLAG = "--additional-config"


@pytest.fixture(scope="module")
def vllm():
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def decode_args(shared, own):
    return Spec.model_validate({"model": "a/b", "engineArgs": shared, "decode": {"engineArgs": own}}).args_of(
        "decode"
    )


def test_of_all_vllms_flags_exactly_ours_are_refused(vllm):
    refused = {flag for flag in vllm._option_string_actions if any(owned.covers(flag) for owned in OWNED)}
    assert refused == set(OWNED_FLAGS)


def test_of_all_vllms_flags_exactly_those_of_context_parallelism_are_taken_for_it(vllm):
    found = {flag for flag in vllm._option_string_actions if context.is_asked_for([flag])}
    assert found == {"--decode-context-parallel-size", "-dcp", "--prefill-context-parallel-size", "-pcp"}


@pytest.mark.parametrize(
    "args",
    [["-pc", "3"], ["-pcp=3"], ["--prefill_context", "2", "--prefill-c=4"], ["--dec", "2"], ["-dcp", "2"]],
)
def test_context_parallelism_is_read_as_vllm_reads_it(vllm, args):
    assert context.is_asked_for(args)
    assert context.prefill_context_size(args) == vllm.parse_args(args).prefill_context_parallel_size


def test_vllm_reads_the_odd_short_forms_that_are_refused(vllm):
    parsed = vllm.parse_args(["-t", "2", "-n4", "-r1"])
    assert (parsed.tensor_parallel_size, parsed.nnodes, parsed.node_rank) == (2, 4, 1)


@pytest.mark.parametrize(
    ("shared", "own", "merged"),
    [
        ([FLAG, '{"a": {"b": 1, "c": 2}}'], [FLAG, '{"a": {"c": 3}}'], {"a": {"b": 1, "c": 3}}),
        ([f'{FLAG}={{"a": "x=1.5"}}'], ["--additional_config", ' {"b": null}'], {"a": "x=1.5", "b": None}),
        (["--additional-conf", '{"a": 1}'], [FLAG, '{"b": 2}'], {"a": 1, "b": 2}),
        ([FLAG, '{"a": {"b": 1}}'], [f"{FLAG}.a.c_d=true"], {"a": {"b": 1, "c_d": True}}),
        ([f"{FLAG}.a", "-1", f"{FLAG}.b", "1"], [FLAG, '{"b": 2}'], {"a": -1, "b": 2}),
        ([f"{FLAG}.a=[1]"], [f"{FLAG}.a=[2]"], {"a": [2]}),
        ([FLAG, '{"a": ["x"]}'], [f"{FLAG}.a+", "y,z"], {"a": ["x", "y", "z"]}),
        ([FLAG, '{"a": {"b": 1}, "c": 1}'], [FLAG, '{"a": 0, "c": {"d": 1}}'], {"a": 0, "c": {"d": 1}}),
    ],
)
def test_json_flags_merge_and_the_role_wins(vllm, shared, own, merged):
    args = decode_args(["--seed", "1", *shared, "--dtype=half"], [*own, "--seed", "2"])
    parsed = vllm.parse_args(list(args))
    assert (parsed.additional_config, parsed.seed, parsed.dtype) == (merged, 2, "half")


def test_a_short_form_merges_with_its_long_one(vllm):
    shared = ["--compilation-config", '{"max_cudagraph_capture_size": 1K, "backend": "1k"}']
    config = vllm.parse_args(list(decode_args(shared, ["-cc.mode=0"]))).compilation_config
    assert (config.max_cudagraph_capture_size, config.backend, config.mode) == (1024, "1k", 0)


@pytest.mark.parametrize("text", ["2k", "2K", "2.5m", "2.5M", "007", "1_0", "1e3", "True", "a=b", "", '"1"'])
def test_a_dotted_value_means_what_it_would_to_vllm(vllm, text):
    dotted = [f"{FLAG}.a", text]
    merged = decode_args([FLAG, "{}"], dotted)
    assert json.loads(merged[1]) == vllm.parse_args(dotted).additional_config


def test_a_role_can_switch_a_shared_setting_off(vllm):
    args = decode_args(["-sc.method=ngram"], ["--speculative-config", "None"])
    assert vllm.parse_args(list(args)).speculative_config is None


@pytest.mark.parametrize(
    "args",
    [
        [FLAG, '{ "a":1 }', "--hf-overrides.b", "2"],
        [FLAG, '{"a": 1}', FLAG, "{a: 2}"],
        [FLAG, "{}", FLAG, '{"a":' * 5000],
        ["--lora-modules", '{"name": "a", "path": "b"}', "--lora-modules", '{"name": "c", "path": "d"}'],
        ["--chat-template", "{{ a }}", "--chat-template", "{{ b }}"],
        ["--quantization", "fp8", "--quantization-config", "{}"],
    ],
)
def test_what_cannot_or_need_not_merge_reaches_vllm_as_typed(args):
    assert merge_json_flags(args) == tuple(args)


FLAGS = st.sampled_from([FLAG, "--additional_conf", "-cc", "--compilation-config", "--seed"])
VALUES = st.sampled_from(['{"a": 1}', '{"a": {"b": [2]}}', "{", "None", "2k", "-1", "x.y=z"])
MENTIONS = st.tuples(FLAGS, st.sampled_from(["", ".a", ".a.b+"]), st.booleans(), VALUES)


@given(st.lists(MENTIONS, max_size=6))
def test_merging_again_changes_nothing(mentions):
    args = []
    for flag, keys, joined, value in mentions:
        args += [f"{flag}{keys}={value}"] if joined else [flag + keys, value]
    once = merge_json_flags(args)
    assert merge_json_flags(once) == once


def test_vllm_takes_every_examples_flags(vllm):
    for example in (Path(__file__).parents[2] / "examples").glob("*.yaml"):
        spec = parse_manifest(example.read_bytes())
        for role in spec.roles:
            assert vllm.parse_args(["--model", spec.model, *spec.args_of(role)]).model == spec.model
