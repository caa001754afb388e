"""The way back, and a KV pool: our flags against vllm-ascend's config check and its own connector."""

import json

import pytest

from kvbaton.protocol.transfer import PrefillParams
from kvbaton.router.formats import pull
from kvbaton.router.policy.placement import Worker
from kvbaton.spec.connector import connector_ports
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Machine, launch
from tests.ascend import checkpoints

SIZES = {"prefill": {"tensorParallel": 4}, "decode": {"tensorParallel": 2}}


@pytest.fixture(scope="module")
def model(vllm_ascend, tmp_path_factory):
    return str(checkpoints.make(tmp_path_factory.mktemp("upstream") / "model", "grouped"))


def configured(model, role, **fields):
    from tests.ascend.engine import configure

    fields = {"model": model, "accelerator": "ascend", "engineArgs": ["--skip-tokenizer-init"], **fields}
    spec = Spec.model_validate(fields)
    plan = launch(spec, role, host="127.0.0.1", port=8100, machine=Machine(8, 8, True))
    return spec, configure(plan.argv, plan.env)


def scheduler_half(config):
    import torch
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup

    layer = AttentionSpec(block_size=128, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
    group = KVCacheGroup({"layer": layer}, FullAttentionManager.config(), 128)
    return KVConnectorFactory.create_connector(
        config, KVConnectorRole.SCHEDULER, KVCacheConfig(8, [], [group])
    )


def request(params):
    from vllm import SamplingParams
    from vllm.v1.request import Request

    sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
    return Request("id", [1] * 200, sampling, None)


def test_its_pull_connector_takes_our_flags_and_the_routers_legs(model):
    import msgspec
    from vllm.v1.request import RequestStatus

    from kvbaton.engine.upstream import describe

    fields = {"kvTransfer": {"connector": "upstream"}, **SIZES}
    spec, config = configured(model, "prefill", **fields)
    source, offered = describe(config), request(msgspec.to_builtins(PrefillParams("transfer")))
    offered.append_output_token_ids(7)
    offered.status = RequestStatus.FINISHED_LENGTH_CAPPED
    held, params = scheduler_half(config).request_finished_all_groups(offered, ([3, 5],))
    assert held
    assert params["remote_port"] == connector_ports(spec, "prefill", 8100).start

    ended = {"choices": [{"finish_reason": "length"}], "usage": {"prompt_tokens": 200}}
    reply = json.dumps(ended | {"kv_transfer_params": params}).encode()
    asked = request(pull.decode_params(Worker("prefill-0", "", source), "transfer", reply))
    _, config = configured(model, "decode", **fields)
    assert scheduler_half(config).get_num_new_matched_tokens(asked, 0) == (200, True)
    target = describe(config)
    assert target.compatibility == source.compatibility
    assert (source.runs_whole, target.runs_whole) == (True, False)


def test_a_pool_beside_ours_leaves_decode_a_pure_consumer(model):
    pool = {"name": "AscendStoreConnector", "config": {"backend": "mooncake"}}
    transfer = configured(model, "decode", decode={"extraConnectors": [pool]})[1].kv_transfer_config
    assert (transfer.is_kv_consumer, transfer.is_kv_producer) == (True, False)
    assert transfer.has_connector("DecodeConnector")
