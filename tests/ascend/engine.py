"""An Ascend engine with all of its ranks in this process.

Real: vLLM's flags, engine core, scheduler and connector hooks, and vllm-ascend's config check, worker, model
loader, drafters and cache allocation. Stood in for: the process groups, and the model runner. Its forward
pass computes nothing, but calls `Engine.forward` with the rows that a step is to write.
"""

import contextlib
import copy
import gc
import os
import resource
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import torch
import vllm_ascend.worker.worker  # first, since it patches what follows
from torch.utils._pytree import tree_leaves
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import core
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu import attn_utils, kv_connector, model_runner
from vllm_ascend import ascend_config
from vllm_ascend.worker.v2.spec_decode import init_speculator

from kvbaton.engine import connector
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.transport import Transport
from tests.ascend import device, paged  # noqa: F401  (gives our kernels' operators their bodies)

CPU = torch.device("cpu")
BLOCKS = 24
SLOTS = Slots(count=4, size=512 << 10)  # so that a prompt takes many frames
TOKEN = 7  # the one that every step samples

# It visits every logger for every logger, which takes longer than all the rest of a start.
vllm_ascend.logger.apply_ascend_log_level = lambda *args, **kwargs: None
# Some fifty ranks at once have more than the usual 1,024 sockets.
resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
gc.freeze()  # or each collection would walk all that has been imported


def configure(argv, env=None):
    """vLLM's config for a server's flags, as vllm-ascend has checked and changed it."""
    from vllm.entrypoints.common.cli_args import make_arg_parser

    ascend_config.clear_ascend_config()
    in_process = mock.patch.object(registry, "_run_in_subprocess", lambda function: function())
    with mock.patch.dict(os.environ, env or {}), in_process:
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(argv)
        return AsyncEngineArgs.from_cli_args(args).create_engine_config()


def _group(rank, size):
    return SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        local_rank=rank,
        world_size=size,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        device_group=SimpleNamespace(size=lambda: size, rank=lambda: rank),
        cpu_group=None,
        device_communicator=None,
        broadcast_object=lambda value, src: value,
    )


_spare_transports = []  # of ranks that have ended: Mooncake takes up to a second to stop


class Rank(vllm_ascend.worker.worker.NPUWorker):
    def __init__(self, config, rank):
        self.vllm_config, self.rank, self.connector, self._transports = config, rank, None, []
        with self.entered():
            super().__init__(config, rank, rank, "")
            self.model_runner = _Runner(config)
            current_platform.update_block_size_for_backend(config)

    @contextlib.contextmanager
    def entered(self):
        """Give the process the globals that this rank's own would have."""
        ranks = _group(self.rank, self.vllm_config.parallel_config.tensor_parallel_size)
        groups = dict.fromkeys(("_PP", "_DP", "_PCP", "_DCP"), _group(0, 1))
        with (
            mock.patch.multiple(parallel_state, _WORLD=ranks, _TP=ranks, _EP=ranks, **groups),
            mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector),
            mock.patch.multiple(connector, Slots=lambda: SLOTS),
            mock.patch("kvbaton.kv_transfer.rank.Transport", self._transport),
            set_current_vllm_config(self.vllm_config),
            device.OnHost(),
        ):
            ascend_config._INIT_VLLM_CONFIG = self.vllm_config  # a copy, so it need not be checked again
            try:
                yield
            finally:
                self.connector = kv_transfer_state._KV_CONNECTOR_AGENT

    def _transport(self, *args):
        self._transports.append(_spare_transports.pop() if _spare_transports else Transport(*args))
        return self._transports[-1]

    @property
    def caches(self):
        """Of the layers that write their own."""
        return {
            name: self.model_runner.caches[name]
            for name, layer in self.layers.items()
            if name in self.model_runner.caches and not getattr(layer, "kv_sharing_target_layer_name", None)
        }

    @property
    def specs(self):
        return self.model_runner.specs

    @property
    def layers(self):
        return self.vllm_config.compilation_config.static_forward_context

    def determine_available_memory(self):
        return 1 << 30

    def extensible_kv_cache_unsupported_reason(self):
        return "this is a CPU"

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def shutdown(self):
        kv_transfer_state.ensure_kv_transfer_shutdown()
        while self._transports:
            _spare_transports.append(self._transports.pop())


class _Runner:
    def __init__(self, config):
        self.config, self.compilation_config = config, config.compilation_config
        config.load_config.device = "cpu"
        # Freeing the device's memory would be most of a start.
        with mock.patch.object(gc, "collect"), mock.patch.object(torch.accelerator, "empty_cache"):
            self.model = get_model(vllm_config=config)
            speculation = config.speculative_config
            if speculation and speculation.method != "ngram_gpu":
                if speculation.method in ("eagle3", "dspark"):
                    model_runner.set_eagle3_aux_hidden_state_layers(self.model, speculation)
                init_speculator(config, CPU).load_model(self.model)

    def get_kv_cache_layer_configs(self):
        return model_runner.get_kv_cache_layer_configs(self.config)

    def initialize_kv_cache(self, cache_config, kv_cache_allocation_context):
        *_, sizes = attn_utils.init_attn_backend(cache_config, self.config, CPU)
        layers = self.compilation_config.static_forward_context
        self.caches = attn_utils.init_kv_cache(layers, cache_config, CPU, sizes, self.config)
        groups = list(enumerate(cache_config.kv_cache_groups))
        self.groups = {name: index for index, group in groups for name in group.layer_names}
        self.specs = {name: spec for _, group in groups for name, spec in group.kv_cache_specs.items()}
        self.kv_connector = kv_connector.get_kv_connector(self.config, self.caches)


class _Ranks(Executor):
    def _init_executor(self):
        self.ranks = []
        for rank in range(self.parallel_config.tensor_parallel_size):
            self.ranks.append(Rank(copy.deepcopy(self.vllm_config), rank))

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None, non_block=False):
        results = []
        for rank in self.ranks:
            with rank.entered():
                if method == "initialize_from_config":
                    results.append(rank.initialize_from_config(args[0][rank.rank]))
                else:
                    results.append(getattr(rank, method)(*args, **(kwargs or {})))
        return results

    def execute_model(self, step, non_block=False):
        future = Future()
        future.set_result(self.kv_output_aggregator.aggregate([self.run(rank, step) for rank in self.ranks]))
        return future

    def check_health(self):
        pass


class Engine:
    def __init__(self, argv, env=None):
        self.outputs = {}  # the last one of each request
        self.tables = {}  # by request and layer: the blocks that it was last stepped with
        self.steps = []  # (request, first token, tokens) for all that was computed
        self.zeroed = set()  # the blocks that the model runner was told to clear
        self.forward = lambda rank, tokens, tables: None
        self.config = configure([*argv, "--num-gpu-blocks-override", str(BLOCKS)], env)
        self._ascend = ascend_config.get_ascend_config()
        # Both would last for the whole process.
        once = mock.patch.multiple(core, freeze_gc_heap=lambda: None, enable_envs_cache=lambda: None)
        # Only for the start: Mooncake reads the environment in each transfer, and crashes if it changes then.
        with mock.patch.dict(os.environ, env or {}), once:
            self.core = core.EngineCore(self.config, _Ranks, False)
        self.core.model_executor.run = self._run
        self.ranks = self.core.model_executor.ranks

    def add(self, request_id, prompt, max_tokens, transfer=None, **sampling):
        extra = {"kv_transfer_params": transfer} if transfer else None
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=extra, **sampling)
        self.core.add_request(
            Request(request_id, prompt, sampling, None, block_hasher=self.core.request_block_hasher)
        )

    def step(self):
        ascend_config._ASCEND_CONFIG, ascend_config._INIT_VLLM_CONFIG = self._ascend, self.config
        outputs, _ = self.core.step()
        self.outputs |= {one.request_id: one for some in outputs.values() for one in some.outputs}

    def finished(self, request_id):
        return request_id in self.outputs and self.outputs[request_id].finished

    @property
    def node(self):
        """Our connector's half in the scheduler."""
        found = self.core.scheduler.connector
        return getattr(found, "_connectors", [found])[0]._node

    @property
    def descriptor(self):
        with self.node.locked() as machine:
            return machine.descriptor

    @property
    def blocks(self):
        return self.core.scheduler.kv_cache_manager.block_pool

    def close(self):
        self.core.scheduler.shutdown()
        self.core.model_executor.shutdown()

    def discard(self):
        """Close, and free its tensors, to which vLLM's registries would hold on."""
        self.close()
        for rank in self.ranks:
            for tensor in tree_leaves([rank.caches, list(rank.model_runner.model.parameters())]):
                if tensor.untyped_storage().resizable():
                    tensor.untyped_storage().resize_(0)

    def _run(self, rank, step):
        scheduler = self.core.scheduler
        self.zeroed.update(step.new_block_ids_to_zero or ())
        with rank.entered():
            hooks = rank.model_runner.kv_connector
            if not step.total_num_scheduled_tokens:
                return copy.copy(hooks.no_forward(step))  # it may be a constant, and will be changed
            hooks.pre_forward(step)
            sampled = {}
            for request_id, count in step.num_scheduled_tokens.items():
                request = scheduler.requests[request_id]
                tokens = torch.arange(request.num_computed_tokens - count, request.num_computed_tokens)
                blocks = scheduler.kv_cache_manager.get_block_ids(request_id)
                self.tables[request_id] = {
                    name: torch.tensor(blocks[index]) for name, index in rank.model_runner.groups.items()
                }
                self.forward(rank, tokens, self.tables[request_id])
                sampled[request_id] = [TOKEN] * (request.num_computed_tokens >= request.num_tokens)
                if rank.rank == 0:
                    self.steps.append((request_id, int(tokens[0]), count))
            hooks.finish_forward()
            return ModelRunnerOutput(
                req_ids=list(sampled),
                sampled_token_ids=list(sampled.values()),
                kv_connector_output=hooks.post_forward(step.finished_req_ids),
            )
