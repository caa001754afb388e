"""For `--worker-cls`: a CPU worker whose attention backend falsely declares batch invariance."""

from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker as Worker

__all__ = ["Worker"]

CPUAttentionBackend.supports_batch_invariance = classmethod(lambda cls: True)
