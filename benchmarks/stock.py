"""vLLM's own MooncakeConnector, made to start on a CPU: it asks for the index of the current accelerator."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import MooncakeConnector

torch.accelerator.current_device_index = lambda: 0

__all__ = ["MooncakeConnector"]
