"""A worker that runs the engine's own Mooncake connector, or no connector at all.

It is the way back from ours, so nothing of ours runs in its scheduler or ranks. All that the router needs is
read from the config that the HTTP server holds.
"""

import asyncio
import os
import socket
import time
from typing import Any

from prometheus_client import REGISTRY, Gauge
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.utils.network_utils import get_ip

from kvbaton.engine import identity, patches, stats
from kvbaton.engine.routes import Routes
from kvbaton.engine.steps import Occupancy
from kvbaton.protocol.addresses import with_port
from kvbaton.protocol.descriptor import ASCEND_PULL, Descriptor, Role
from kvbaton.protocol.stats import EngineStats

_NONE = "none"


class UpstreamRoutes(Routes):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app)
        self._described: Descriptor | None = None
        self._gauge = Gauge(
            "kvbaton_upstream_connector",
            "1 for the engine's own connector, which runs in place of kvbaton's.",
            ["model_name", "role", "connector"],
        )
        self._occupancy = Occupancy()
        patches.skip_unmetered_connectors()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or not scope["path"].startswith("/v1/"):
            return await super().__call__(scope, receive, send)
        rank = Headers(scope=scope).get("x-data-parallel-rank", "0")
        self._occupancy.change(rank, 1, time.monotonic())
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._occupancy.change(rank, -1, time.monotonic())

    async def descriptor(self, state: Any) -> Descriptor:
        if state.engine_client.errored:
            raise TimeoutError
        if self._described is None:
            self._described = await asyncio.to_thread(describe, state.vllm_config)
        return self._described

    async def stats(self, state: Any) -> EngineStats | None:
        descriptor = await self.descriptor(state)
        return stats.of_registry(descriptor, REGISTRY, self._occupancy.seconds(time.monotonic()))

    async def refresh_metrics(self, state: Any) -> None:
        self._gauge.clear()
        if not state.engine_client.errored:
            own = await self.descriptor(state)
            self._gauge.labels(own.compatibility.model, own.role, own.compatibility.protocol).set(1)


def describe(config: Any) -> Descriptor:
    """Reads samples of the weights, so it blocks."""
    transfer, model, cache = config.kv_transfer_config, config.model_config, config.cache_config
    name, extra = (transfer.kv_connector, transfer.kv_connector_extra_config) if transfer else (_NONE, {})
    if name == "MultiConnector":
        name, extra = (extra["connectors"][0][key] for key in ("kv_connector", "kv_connector_extra_config"))
    role: Role = "prefill" if transfer and transfer.kv_role == "kv_producer" else "decode"
    dtype = str(model.dtype).removeprefix("torch.") if cache.cache_dtype == "auto" else cache.cache_dtype
    # These connectors copy blocks as they are, so what ours would convert must be equal.
    if name == _NONE:
        geometry, endpoint, transport = dtype, "", _NONE
    elif name == ASCEND_PULL:
        geometry = f"{dtype}, from TP {extra['prefill']['tp_size']} to TP {extra['decode']['tp_size']}"
        if stages := extra["prefill"].get("pp_size"):
            geometry += f", from {stages} stages"
        endpoint, transport = "", "ascend"  # prefill's reply says where to read
    else:
        geometry = f"{dtype}, in blocks of {cache.block_size} tokens"
        endpoint = f"http://{with_port(get_ip(), envs.VLLM_MOONCAKE_BOOTSTRAP_PORT)}" * (role == "prefill")
        transport = "tcp" if "MC_FORCE_TCP" in os.environ else "auto"  # it does not tell what Mooncake chose
    return Descriptor(
        role=role,
        boot_id=transfer.engine_id if transfer else config.instance_id,
        compatibility=identity.compatibility(config, geometry, name),
        endpoints=(endpoint,) * config.parallel_config.data_parallel_size,
        runs_whole=name != ASCEND_PULL or role == "prefill",
        node=socket.gethostname(),
        tensor_parallel=config.parallel_config.tensor_parallel_size,
        cuts_prompt=role == "prefill" and config.model_config.is_hybrid,
        transport=transport,
        kernels="none",
        dtype=dtype,
        block_size=cache.block_size,
        max_model_len=model.max_model_len,
        vocab_size=model.get_vocab_size(),
        max_logprobs=model.get_vocab_size() if model.max_logprobs < 0 else model.max_logprobs,
        seats=config.scheduler_config.max_num_seqs,
        cache_tokens=cache.kv_cache_size_tokens or 0,
        prefixes="guessed" if cache.enable_prefix_caching else "none",
    )
