"""The feed-forward layers. vLLM's fused experts for a CPU lack K3's activation, so each runs by itself."""

from typing import Any

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.activation import SiluAndMul, SituAndMul
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.layernorm import RMSNorm

from kvbaton.plugins.kimi_k3.linear import column, replicated, row


class Mlp(nn.Module):
    def __init__(self, config: Any, width: int, inner: int, *, reduce: bool = True) -> None:
        """Without `reduce`, the result is this rank's term of a sum over all ranks."""
        super().__init__()
        self.gate_proj, self.up_proj = column(width, inner), column(width, inner)
        self.down_proj = row(inner, width, reduce_results=reduce)
        self.activation = (
            SituAndMul(config.activation_situ_beta or 1.0, config.activation_situ_linear_beta)
            if config.hidden_act == "situ"
            else SiluAndMul()
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        both = torch.cat([self.gate_proj(hidden), self.up_proj(hidden)], dim=-1)
        output: torch.Tensor = self.down_proj(self.activation.forward_native(both))
        return output


class Gate(nn.Module):
    """Chooses in float32, whatever the model's dtype."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config
        self.weight = nn.Parameter(torch.empty(config.num_experts, config.hidden_size, dtype=torch.float32))
        self.e_score_correction_bias = nn.Parameter(torch.empty(config.num_experts, dtype=torch.float32))

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The shares and the numbers of each token's experts, both [token, choice]."""
        config = self._config
        shares, experts = select_experts(
            hidden,
            hidden.float() @ self.weight.T,
            top_k=config.num_experts_per_token,
            use_grouped_topk=True,  # its other path has neither the sigmoid nor the bias
            num_expert_group=config.num_expert_group if config.use_grouped_topk else 1,
            topk_group=config.topk_group if config.use_grouped_topk else 1,
            renormalize=config.moe_renormalize,
            scoring_func=config.moe_router_activation_func,
            routed_scaling_factor=config.routed_scaling_factor,
            e_score_correction_bias=self.e_score_correction_bias,
        )
        return shares, experts


class Experts(nn.Module):
    """K3's routed experts work in a narrower space than the model's. Kimi Linear's do not."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        narrow, shared = config.routed_expert_hidden_size, config.num_shared_experts
        self.gate = Gate(config)
        self.experts = nn.ModuleList(
            Mlp(config, narrow or hidden, inner, reduce=False) for _ in range(config.num_experts)
        )
        self.shared_experts = Mlp(config, hidden, shared * inner) if shared else None
        self.routed_expert_down_proj = replicated(hidden, narrow) if narrow else nn.Identity()
        self.routed_expert_norm = (
            RMSNorm(narrow, config.rms_norm_eps) if narrow and config.latent_moe_use_norm else nn.Identity()
        )
        self.routed_expert_up_proj = replicated(narrow, hidden) if narrow else nn.Identity()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        shares, chosen = self.gate(hidden)
        inputs = self.routed_expert_down_proj(hidden)
        total = torch.zeros_like(inputs, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == expert)
            total.index_add_(0, tokens, self.experts[expert](inputs[tokens]) * shares[tokens, choices, None])
        total = tensor_model_parallel_all_reduce(total).to(hidden.dtype)
        output: torch.Tensor = self.routed_expert_up_proj(self.routed_expert_norm(total))
        return output if self.shared_experts is None else output + self.shared_experts(hidden)
