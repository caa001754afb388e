"""The base of both connectors: start-up, the descriptor, and the hooks that neither needs.

vLLM makes one connector in the scheduler's process and one in each rank's. Each builds its own half.
"""

import socket
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    SupportsHMA,
)
from vllm.utils.network_utils import get_ip

from kvbaton.engine import determinism, discovery, identity, patches, versions
from kvbaton.engine.feed import Feed, knowledge
from kvbaton.engine.platforms import platform_of
from kvbaton.engine.reports import scheduler_address
from kvbaton.engine.roll import call_roll
from kvbaton.engine.steps import Steps
from kvbaton.kernels.wire import DTYPES
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import M, Node
from kvbaton.kv_transfer.planes import geometry
from kvbaton.kv_transfer.rank import Cache, Rank
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.protocol.descriptor import Descriptor, Role
from kvbaton.protocol.messages import Grant


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    address: str
    geometry: str
    transport: str
    kernels: str
    dtype: str
    stages: tuple[int, ...]
    draft: str  # the geometry of a drafter's planes, if it has any
    fell_back: bool = False  # see `Descriptor`, for this and the next
    exporter: str = ""


class Connector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    worker_role: ClassVar[Role]
    _cache_hit_source = versions.peer_hit_source()

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._platform = platform_of(vllm_config, self.worker_role)
        discovery.check_supported(self._platform, kv_cache_config)
        self._groups = versions.cache_groups(kv_cache_config, vllm_config.num_speculative_tokens)
        self._is_recurrent = any(group.states for group in self._groups)
        # A prompt that is not handed over gives other numbers.
        self._runs_whole = self._platform.runs_whole and not determinism.is_on()
        self._node: Node[Any] | None = None
        self._feed: Feed | None = None
        self._steps = Steps()
        self._handshake: RankHandshake | None = None

    @abstractmethod
    def _make_rank(
        self, cache: Cache, host: str, transport: str, slots: Slots, timing: Timing
    ) -> Rank[Any]: ...

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if determinism.is_on():
            determinism.check(self._vllm_config)  # again, since VLLM_PLUGINS can turn our patches off
        cache = discovery.discover(
            self._platform, self._kv_cache_config, kv_caches, get_tensor_model_parallel_rank()
        )
        if self._vllm_config.device_config.device_type == "cpu":
            patches.survive_seeded_chunks()
        transport = self._kv_transfer_config.get_from_extra_config("transport", "auto")
        self._node = rank = self._make_rank(cache, get_ip(), transport, Slots(), Timing())
        rank.start()
        own, drafts = (
            [plane for plane in cache.shard.planes if plane.draft == draft] for draft in (False, True)
        )
        static = next((plane for plane in own if plane.is_static), None)
        first = static or next((plane for plane in own if not plane.rows), own[0])
        self._handshake = RankHandshake(
            rank.address,
            geometry(own),
            rank.transport.name,
            cache.kernels.name,
            str(DTYPES[first.dtype]).removeprefix("torch."),
            cache.shard.stages,
            geometry(drafts) if drafts else "",
            rank.transport.fell_back,
        )

    def get_handshake_metadata(self) -> RankHandshake | None:
        return self._handshake

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], RankHandshake]) -> None:
        """Keyed by stage and rank."""
        self.set_xfer_handshake_metadata(dict(enumerate(metadata[key] for key in sorted(metadata))))

    def _start_scheduler(
        self, make: Callable[[Descriptor, Grant, Timing, str], M], handshakes: dict[int, RankHandshake]
    ) -> Node[M]:
        config, first = self._vllm_config, handshakes[0]
        # On decode too, which learns from it how its own cache lies.
        self._grant = Grant(
            "",
            tuple(handshakes[rank].address for rank in range(len(handshakes))),
            first.stages,
            first.draft and identity.drafter(config, first.draft),
            max(1, versions.draft_lookahead(config)),
        )
        # vLLM resets `data_parallel_rank` where the ranks of a dense model need not keep step.
        copy = config.parallel_config.data_parallel_index
        sockets = Sockets(get_ip(), None if copy else scheduler_address(self._kv_transfer_config.engine_id))
        self._feed = feed = Feed(
            config, self._groups, self._kv_cache_manager.block_pool, self._steps, get_ip()
        )
        feed.start()
        vocab_size, limit = config.model_config.get_vocab_size(), config.model_config.max_logprobs
        descriptor = Descriptor(
            role=self.worker_role,
            boot_id=uuid.uuid4().hex,
            compatibility=identity.compatibility(config, first.geometry),
            endpoints=(sockets.address,),
            runs_whole=self._runs_whole,
            node=socket.gethostname(),
            tensor_parallel=config.parallel_config.tensor_parallel_size,
            transport=first.transport,
            kernels=first.kernels,
            dtype=first.dtype,
            block_size=config.cache_config.block_size,
            max_model_len=config.model_config.max_model_len,
            vocab_size=vocab_size,
            max_logprobs=vocab_size if limit < 0 else limit,
            cuts_prompt=self.worker_role == "prefill" and self._is_recurrent,
            exporter=first.exporter,
            seats=config.scheduler_config.max_num_seqs,
            cache_tokens=feed.cache_tokens,
            prefixes=knowledge(config, self._groups),
            fell_back=any(each.fell_back for each in handshakes.values()),
        )
        if roll := self._kv_transfer_config.get_from_extra_config("roll", None):
            whole = call_roll(roll["address"], copy, roll["ranks"], descriptor)
            # Claims name prefill by the boot id that rank 0 publishes. To prefill, each of decode's ranks
            # is a claimant of its own, with its own share of the slots.
            boot_id = (whole if self.worker_role == "prefill" else descriptor).boot_id
            descriptor = msgspec.structs.replace(whole, boot_id=boot_id, exporter=first.exporter)
        self._node = node = Node(
            make(descriptor, self._grant, Timing(), feed.address), sockets, patches.doze_while_waiting()
        )
        node.start()
        return node

    def shutdown(self) -> None:
        for node in filter(None, (self._node, self._feed)):
            node.close()

    def on_new_request(self, request: Any) -> None:
        assert self._feed
        self._feed.admit(request)
        self._steps.admit(request)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._steps.loads(request.request_id, num_external_tokens)

    def _begin_step(self, scheduler_output: Any) -> None:
        """For `build_connector_meta` to call."""
        self._steps.begin(scheduler_output.num_scheduled_tokens, time.monotonic())

    def take_events(self) -> tuple[()]:
        """The one hook that vLLM calls at the end of every step, even with --disable-log-stats."""
        self._steps.end(time.monotonic())
        return ()

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        return self._finish(request), None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        """MultiConnector calls this one instead, if any of its connectors knows only one cache group."""
        return self._finish(request), None

    def _finish(self, request: Any) -> bool:
        """True if the request's blocks must outlive it."""
        assert self._feed
        self._feed.finish(request)
        self._steps.finish(request.request_id)
        return False

    # Neither side needs a hook inside the forward pass, so it may run as a captured graph.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass
