"""An engine made of vLLM's asynchronous scheduler, its runner's connector hooks, and a script for a model.

Ascend and CUDA schedule a step while the one before it still runs, which vLLM's CPU build never does. Here a
step runs only once the next has been scheduled. Its token is a digest of the rows in the cache, so an answer
is right only if every row was.
"""

import dataclasses
import json
import uuid
from collections import deque
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import extract_hidden_states, registry
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils, single_type_kv_cache_manager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu import kv_connector as hooks

from kvbaton.prefill_worker.hidden_states import exporter
from kvbaton.spec.connector import transfer_flags
from kvbaton.spec.deployment import Spec

LAYER, HEADS, WIDTH, BLOCK, VOCABULARY = "model.layers.0.self_attn.attn", 2, 32, 32, 1000
STATES, STATES_BLOCK = "cache_only_layers.1", 16
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": HEADS * WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
}


def rows_of(tokens, start):
    """[token, K or V, head, channel], in whole numbers."""
    seeds = torch.tensor(tokens) * 31 + torch.arange(start, start + len(tokens)) * 7
    channels = torch.arange(1, 2 * HEADS * WIDTH + 1)
    return (seeds[:, None] * channels % 1009).float().view(-1, 2, HEADS, WIDTH)


def token_after(rows):
    weights = torch.arange(1, rows.numel() + 1) % 97 + 1
    return int(rows.flatten().double() @ weights.double()) % VOCABULARY  # raises for a row of NaN


def right_answer(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(token_after(rows_of(tokens, 0)))
    return tokens[len(prompt) :]


def _halves(cache):
    """Views of the CPU's `vec` layout, each [block, token, head, channel]."""
    keys, values = cache.view(len(cache), HEADS, 2, -1).unbind(2)
    return (
        keys.view(-1, HEADS, WIDTH, BLOCK).permute(0, 3, 1, 2),
        values.view(-1, HEADS, BLOCK, WIDTH).transpose(1, 2),
    )


def _write(layer, keys, values, cache, slots):
    for half, rows in zip(_halves(cache), (keys, values), strict=True):
        half[slots // BLOCK, slots % BLOCK] = rows


def _write_states(layer, rows, cache, slots):
    extract_hidden_states.basic_cache(rows, cache, slots)


def _group(config, name, kind, **layout):
    if hasattr(interface, "KVCacheGroupSpec"):
        single_type_kv_cache_manager.register_all_kvcache_specs(config)
        return interface.KVCacheGroupSpec([name], (kind or interface.FullAttentionSpec)(**layout))
    manager = single_type_kv_cache_manager.FullAttentionManager.config()  # 0.35
    return interface.KVCacheGroup(
        {name: (kind or interface.AttentionSpec)(**layout)}, manager, layout["block_size"]
    )


def _cache_config(config, blocks):
    layout = {"num_kv_heads": HEADS, "dtype": torch.float32}
    groups = [_group(config, LAYER, None, block_size=BLOCK, head_size=WIDTH, **layout)]
    if config.speculative_config:
        kind, layout = (
            interface.HiddenStateCacheSpec,
            {**layout, "num_kv_heads": 2, "head_size": HEADS * WIDTH},
        )
        groups.append(_group(config, STATES, kind, block_size=STATES_BLOCK, **layout))
    config.cache_config.num_gpu_blocks = blocks
    return interface.KVCacheConfig(blocks, [], groups, kv_cache_layout="LBHNC")


class Engine:
    def __init__(self, folder, role, blocks, states=None):
        """With a folder for `states`, a token's K and V also stand for its hidden states in two layers."""
        (folder / "config.json").write_text(json.dumps(MODEL))
        spec = Spec(model="m", hiddenStates=states and {"layers": [0, 1], "path": str(states)})
        draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [0, 1]}}
        extraction = {
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": draft,
        }
        flags = EngineArgs(
            model=str(folder),
            dtype="float32",
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=512,
            max_num_batched_tokens=64,
            max_num_seqs=8,
            block_size=BLOCK,
            kv_transfer_config=KVTransferConfig(**json.loads(transfer_flags(spec, role, 0, None)[1])),
            speculative_config=states and extraction,
            async_scheduling=True,
        )
        with (
            # The CPU's own check would make scheduling synchronous.
            mock.patch.object(type(current_platform), "check_and_update_config"),
            mock.patch.object(registry, "_run_in_subprocess", lambda function: function()),
        ):
            config = flags.create_engine_config()
        # Or it would admit no prompt that might not fit, and so never preempt one.
        config.scheduler_config.scheduler_reserve_full_isl = False
        impl = SimpleNamespace(do_kv_cache_update=_write)
        config.compilation_config.static_forward_context[LAYER] = SimpleNamespace(isa="vec", impl=impl)
        caches = _cache_config(config, blocks)
        self._cache = torch.zeros(blocks, HEADS, BLOCK, 2 * WIDTH)
        self._states, tensors = None, {LAYER: self._cache}
        if states:
            self._states = tensors[STATES] = torch.zeros(blocks, 2, STATES_BLOCK, HEADS * WIDTH)
            config.compilation_config.static_forward_context[STATES] = SimpleNamespace(
                num_heads=2, head_size=HEADS * WIDTH, impl=SimpleNamespace(do_kv_cache_update=_write_states)
            )
        self.rank = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)
        with (
            mock.patch.object(hooks, "get_kv_transfer_group", return_value=self.rank),
            mock.patch("kvbaton.engine.connector.get_tensor_model_parallel_rank", return_value=0),
            mock.patch.multiple(
                exporter, get_tensor_model_parallel_rank=lambda: 0, resolve_obj_by_qualname=mock.Mock()
            ),
            mock.patch("kvbaton.engine.patches.survive_seeded_chunks"),
        ):
            self._hooks = hooks.ActiveKVConnector(config, tensors)
        self._cache.fill_(float("nan"))
        self._hashed = STATES_BLOCK if states else BLOCK
        self.scheduler = AsyncScheduler(config, caches, StructuredOutputManager(config), BLOCK, self._hashed)
        self.connector = self.scheduler.connector
        self.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): self.rank.get_handshake_metadata()})
        kv_cache_utils.init_none_hash(sha256)
        self._queued = deque()
        self._tokens = {}  # by request, with those sampled but not yet seen by the scheduler

    def close(self):
        self.connector.shutdown()
        self.rank.shutdown()

    def add(self, prompt, length, params, **more):
        sampling = SamplingParams(
            max_tokens=length, ignore_eos=True, extra_args={"kv_transfer_params": params}
        )
        hasher = kv_cache_utils.get_request_block_hasher(self._hashed, sha256)
        request = Request(uuid.uuid4().hex, list(prompt), sampling, None, block_hasher=hasher, **more)
        self._tokens[request.request_id] = list(prompt)
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    @property
    def is_idle(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return not (self._queued or self.scheduler.requests or pool.get_usage())

    def step(self):
        """Schedules one step, and runs the one before it."""
        scheduler, ahead = self.scheduler, 0
        if scheduler.has_requests():
            plan, work, ahead = scheduler.schedule(), {}, 1
            for name, count in plan.num_scheduled_tokens.items():
                stop = scheduler.requests[name].num_computed_tokens
                tables = scheduler.kv_cache_manager.get_block_ids(name)
                work[name] = (
                    stop - count,
                    stop,
                    [torch.tensor(table) for table in tables],
                    scheduler.requests[name].is_prefill_chunk,
                )
            self._queued.append((plan, work))
        if len(self._queued) > ahead:
            plan, work = self._queued.popleft()
            scheduler.update_from_output(plan, self._run(plan, work))

    def _run(self, plan, work):
        if not work:
            return self._hooks.no_forward(plan)
        self._hooks.pre_forward(plan)
        sampled = [self._forward(self._tokens[name], *each) for name, each in work.items()]
        self._hooks.finish_forward()
        fields = {
            "req_ids": list(work),
            "req_id_to_index": {name: index for index, name in enumerate(work)},  # not in 0.35
            "sampled_token_ids": sampled,
            "kv_connector_output": self._hooks.post_forward(plan.finished_req_ids),
        }
        known = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
        return ModelRunnerOutput(**{name: value for name, value in fields.items() if name in known})

    def _forward(self, tokens, start, stop, tables, is_chunk):
        positions = torch.arange(stop)
        if self._states is not None:
            slots = tables[1][positions // STATES_BLOCK] * STATES_BLOCK + positions % STATES_BLOCK
            _write_states(None, rows_of(tokens[start:stop], start).flatten(2), self._states, slots[start:])
        blocks, offsets = tables[0][positions // BLOCK], positions % BLOCK
        slots = (blocks * BLOCK + offsets)[start:]
        _write(None, *rows_of(tokens[start:stop], start).unbind(1), self._cache, slots)
        if is_chunk:
            return []
        rows = torch.stack([half[blocks, offsets] for half in _halves(self._cache)], dim=1)
        tokens[stop:] = [token_after(rows)]
        return tokens[stop:]
