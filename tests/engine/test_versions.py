"""What differs between vLLM's releases. It runs on each tested one."""

import os
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from kvbaton.kv_transfer.groups import Group
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Machine, Place, launch

pytestmark = pytest.mark.slow


def test_a_followers_flags_are_read_and_name_what_can_be_loaded():
    from kvbaton.engine import follower

    for connector in ("kvbaton", "upstream"):
        sizes = {"tensorParallel": 2, "nodes": 2}
        spec = Spec.model_validate({"model": "a/b", "decode": sizes, "kvTransfer": {"connector": connector}})
        machine, place = Machine(1, 1, True), Place(1, "192.0.2.1")
        plan = launch(spec, "decode", host="192.0.2.2", port=8200, machine=machine, place=place)
        with mock.patch.dict(os.environ):
            args = follower.server_arguments(list(plan.argv))
        transfer = args.kv_transfer_config
        assert (args.headless, args.node_rank, transfer.is_kv_consumer) == (True, 1, True)
        assert pkgutil.resolve_name(f"{transfer.kv_connector_module_path}:{transfer.kv_connector}")
        assert pkgutil.resolve_name(*args.middleware)


def test_a_prompt_has_one_digest_in_every_release():
    from vllm import SamplingParams
    from vllm.v1.request import Request

    from kvbaton.engine.identity import prompt_of

    assert (
        prompt_of(Request("id", [1, 2, 3], SamplingParams(), None)).tokens
        == "3 tokens, a36b1f2c3f84522dd1005145646617d7"
    )


def test_a_window_is_seen_whether_the_spec_or_the_manager_has_it():
    from vllm.v1 import kv_cache_interface as interface
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

    from kvbaton.engine.versions import cache_groups, cache_layers

    layout = {"block_size": 32, "num_kv_heads": 1, "head_size": 64, "dtype": torch.float32}
    if hasattr(interface, "KVCacheGroupSpec"):
        group = interface.KVCacheGroupSpec(["a"], interface.SlidingWindowSpec(**layout, sliding_window=64))
    else:
        manager = SlidingWindowManager.config(sliding_window=64)
        group = interface.KVCacheGroup({"a": interface.AttentionSpec(**layout)}, manager, 32)
    caches = SimpleNamespace(kv_cache_groups=[group])
    assert cache_layers(caches)["a"].kind == "sliding-window attention"
    assert cache_groups(caches) == (Group(32, window=64),)
