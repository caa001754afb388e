"""vLLM's own Mooncake connector, with the patches that it takes to run on a CPU."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector

from kvbaton.engine import patches


# vLLM finds a connector's statistics by its class's name, so that stays.
class MooncakeConnector(mooncake_connector.MooncakeConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if role == KVConnectorRole.WORKER:
            patches.number_the_cpu()
            patches.survive_seeded_chunks()
        super().__init__(vllm_config, role, kv_cache_config)
