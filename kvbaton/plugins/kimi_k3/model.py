"""The layers and the model. Attributes have the names of the checkpoint's tensors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateCopyFuncCalculator,
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid
from vllm.model_executor.models.utils import maybe_prefix

from kvbaton.plugins.kimi_k3 import residuals, weights
from kvbaton.plugins.kimi_k3.experts import Experts, Mlp
from kvbaton.plugins.kimi_k3.kda import DeltaAttention
from kvbaton.plugins.kimi_k3.mla import LatentAttention


class Stream(NamedTuple):
    """What flows between sublayers, each [token, channel]. Kimi Linear saves no blocks."""

    saved: tuple[torch.Tensor, ...]  # the embeddings, and the sum of each finished block of layers
    running: torch.Tensor

    def read(self, norm: Any, projection: Any) -> torch.Tensor:
        if not self.saved:
            return self.running
        weight = norm.weight.float() * projection.weight[0].float()
        return residuals.mix([*self.saved, self.running], weight, norm.variance_epsilon)

    def add(self, output: torch.Tensor) -> "Stream":
        return Stream(self.saved, self.running + output)

    def restart(self) -> "Stream":
        return Stream((*self.saved, self.running), torch.zeros_like(self.running))


def _scorer(config: Any) -> tuple[Any, Any]:
    """The norm and the projection by which a reader of the stream weighs its blocks."""
    if config.attn_res_block_size is None:
        return None, None
    return RMSNorm(config.hidden_size, config.rms_norm_eps), nn.Linear(config.hidden_size, 1, bias=False)


class Layer(nn.Module):
    def __init__(self, vllm_config: Any, index: int, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        attention = DeltaAttention if config.is_kda_layer(index) else LatentAttention
        self.self_attn = attention(config, vllm_config, f"{prefix}.self_attn")
        self._is_sparse = (
            config.is_moe and index >= config.first_k_dense_replace and index % config.moe_layer_freq == 0
        )
        if self._is_sparse:
            self.block_sparse_moe = Experts(config)
        else:
            self.mlp = Mlp(config, config.hidden_size, config.intermediate_size)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attention_res_norm, self.self_attention_res_proj = _scorer(config)
        self.mlp_res_norm, self.mlp_res_proj = _scorer(config)
        size = config.attn_res_block_size
        self._starts_block = size is not None and index % size == 0

    def forward(self, stream: Stream, positions: torch.Tensor) -> Stream:
        hidden = stream.read(self.self_attention_res_norm, self.self_attention_res_proj)
        if self._starts_block:
            stream = stream.restart()
        stream = stream.add(self.self_attn(self.input_layernorm(hidden), positions))
        hidden = self.post_attention_layernorm(stream.read(self.mlp_res_norm, self.mlp_res_proj))
        return stream.add(self.block_sparse_moe(hidden) if self._is_sparse else self.mlp(hidden))


class Decoder(nn.Module):
    def __init__(self, vllm_config: Any, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(
            Layer(vllm_config, index, f"{prefix}.layers.{index}") for index in range(config.num_hidden_layers)
        )
        self.output_attn_res_norm, self.output_attn_res_proj = _scorer(config)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, embeddings: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        stream = Stream((), embeddings)
        for layer in self.layers:
            stream = layer(stream, positions)
        hidden: torch.Tensor = self.norm(stream.read(self.output_attn_res_norm, self.output_attn_res_proj))
        return hidden


class KimiForCausalLM(nn.Module, HasInnerState, IsHybrid):  # type: ignore[misc]
    """It declares no media, so vLLM itself refuses a request with an image."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_text_config
        self.model = Decoder(vllm_config, maybe_prefix(prefix, "model"))
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.logits_processor = LogitsProcessor(config.vocab_size, scale=getattr(config, "logit_scale", 1.0))

    def embed_input_ids(self, input_ids: torch.Tensor) -> Any:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.model(embeddings, positions)

    def compute_logits(self, hidden_states: torch.Tensor) -> Any:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, stored: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return weights.load(self, self.config, stored)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> Any:
        return MambaStateDtypeCalculator.kda_state_dtype(
            vllm_config.model_config.dtype, vllm_config.cache_config.mamba_cache_dtype
        )

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> Any:
        kda = vllm_config.model_config.hf_text_config.linear_attn_config
        return MambaStateShapeCalculator.kda_state_shape(
            vllm_config.parallel_config.tensor_parallel_size,
            kda["num_heads"],
            kda["head_dim"],
            conv_kernel_size=kda["short_conv_kernel_size"],
        )

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.kda_state_copy_func()
