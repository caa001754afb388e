"""A checkpoint's logprobs, by neither vLLM nor our model.

Kimi Linear is `transformers`' own. For K3, its attention layers, router and norms are used as they are, and
what K3 adds is written out from the formulas.
"""

import functools
import json
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch.nn import functional
from transformers.models.kimi_linear import modeling_kimi_linear as kimi

from tests import models


def logprobs(folder, prompt, continuation):
    """[step, vocabulary]: the distribution from which each token of `continuation` is drawn."""
    if "attn_res_block_size" not in _config(folder):
        return models.logprobs(folder, prompt, continuation)
    with torch.no_grad():
        return _k3(folder)(torch.tensor([*prompt, *continuation[:-1]]), len(continuation)).log_softmax(-1)


def mixture(candidates, norm, projection, epsilon):
    values = torch.stack(list(candidates)).double()
    keys = values / (values.square().mean(-1, keepdim=True) + epsilon).sqrt() * norm
    shares = (keys * projection).sum(-1, keepdim=True).softmax(0)
    return (shares * values).sum(0).to(candidates[0].dtype)


def _config(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    return config.get("text_config", config)


@functools.cache
def _k3(folder):
    stored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    return K3(
        _config(folder), {name.removeprefix("language_model."): x.float() for name, x in stored.items()}
    )


def _part(weights, prefix):
    return {
        name.removeprefix(f"{prefix}."): x for name, x in weights.items() if name.startswith(f"{prefix}.")
    }


class K3:
    def __init__(self, config, weights):
        self.config, self.weights = config, weights
        # KDA's convolution takes its activation from this field, and is SiLU in K3 too.
        self.shared = transformers.KimiLinearConfig(**{**config, "hidden_act": "silu"})
        self.shared._attn_implementation = "eager"

    def __call__(self, tokens, last):
        model = _part(self.weights, "model")
        saved, running = [], model["embed_tokens.weight"][tokens]
        for index in range(self.config["num_hidden_layers"]):
            layer = _part(model, f"layers.{index}")
            hidden = self.norm(
                self.mix([*saved, running], layer, "self_attention_res"), layer, "input_layernorm"
            )
            attend = self.kda if "self_attn.A_log" in layer else self.mla
            attended = attend(hidden, _part(layer, "self_attn"), index)
            if index % self.config["attn_res_block_size"] == 0:
                saved, running = [*saved, running], attended
            else:
                running = running + attended
            hidden = self.norm(
                self.mix([*saved, running], layer, "mlp_res"), layer, "post_attention_layernorm"
            )
            dense = _part(layer, "mlp")
            running = running + (
                self.mlp(hidden, dense) if dense else self.experts(hidden, _part(layer, "block_sparse_moe"))
            )
        hidden = self.norm(self.mix([*saved, running], model, "output_attn_res"), model, "norm")
        return hidden[-last:] @ self.weights["lm_head.weight"].T

    def mix(self, candidates, weights, name):
        norm, projection = weights[f"{name}_norm.weight"], weights[f"{name}_proj.weight"]
        return mixture(candidates, norm, projection, self.config["rms_norm_eps"])

    def norm(self, hidden, weights, name):
        return functional.rms_norm(
            hidden, hidden.shape[-1:], weights[f"{name}.weight"], self.config["rms_norm_eps"]
        )

    def kda(self, hidden, weights, index):
        layer, bound = kimi.KimiLinearDeltaAttention(self.shared, index), self.config["linear_attn_config"]
        # The output gate has full rank, and the decay is bounded.
        layer.g_a_proj, layer.g_b_proj = torch.nn.Identity(), _linear(weights.pop("g_proj.weight"))
        raw = hidden @ weights.pop("f_a_proj.weight").T @ weights.pop("f_b_proj.weight").T + weights.pop(
            "dt_bias"
        )
        raw = raw.view(1, len(hidden), layer.num_heads, -1) * weights.pop("A_log").exp()[:, None]
        del layer.forget_gate
        layer.forget_gate = lambda _: bound["gate_lower_bound"] * raw.sigmoid()
        weights["conv1d.weight"] = torch.cat([weights.pop(f"{part}_conv1d.weight") for part in "qkv"])
        layer.load_state_dict({**weights, "g_b_proj.weight": layer.g_b_proj.weight})
        return layer(hidden[None])[0]

    def mla(self, hidden, weights, index):
        layer, gate = kimi.KimiLinearAttention(self.shared, index), weights.pop("g_proj.weight")
        layer.load_state_dict(weights)
        layer.o_proj.register_forward_pre_hook(lambda _, args: args[0] * (hidden @ gate.T).sigmoid())
        return layer(hidden[None], torch.full((len(hidden), len(hidden)), -torch.inf).triu(1))[0][0]

    def mlp(self, hidden, weights, names=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (weights[f"{name}.weight"].T for name in names)
        gate, up = hidden @ gate, hidden @ up
        beta, linear = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        return (beta * (gate / beta).tanh() * gate.sigmoid() * linear * (up / linear).tanh()) @ down

    def experts(self, hidden, weights):
        router = kimi.KimiLinearTopkRouter(self.shared)
        router.load_state_dict(_part(weights, "gate"))
        _, shares, chosen = router(hidden)
        narrow = hidden @ weights["routed_expert_down_proj.weight"].T
        total = sum(
            self.mlp(narrow, _part(weights, f"experts.{expert}"), ("w1", "w3", "w2"))
            * (shares * (chosen == expert)).sum(-1, keepdim=True)
            for expert in range(self.config["num_experts"])
        )
        routed = self.norm(total, weights, "routed_expert_norm") @ weights["routed_expert_up_proj.weight"].T
        return routed + self.mlp(hidden, _part(weights, "shared_experts"))


def _linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.copy_(weight)
    return layer
