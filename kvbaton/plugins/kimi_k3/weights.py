"""From a checkpoint's names to the model's parameters. vLLM's own check passes over a missing matrix."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from kvbaton.errors import KvbatonError

_EXPERT = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def load(model: nn.Module, config: Any, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
    """Returns the names of the parameters, having filled them all."""
    parameters = dict(model.named_parameters())
    wanted = {
        source: (parameter, shard)
        for name, parameter in parameters.items()
        for source, shard in _sources(name, config)
    }
    for stored, tensor in weights:
        name = re.sub(r"^language_model\.(?=layers\.)", "model.", stored).removeprefix("language_model.")
        if name in wanted:
            parameter, shard = wanted.pop(name)
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)
        elif not _is_unused(name, config):
            raise KvbatonError(f"the checkpoint has {stored}, which its config.json has no place for")
    if wanted:
        raise KvbatonError(
            f"the checkpoint lacks {len(wanted)} of the weights that its config.json calls for, "
            f"{min(wanted)} among them: download it again"
        )
    return set(parameters)


def _sources(name: str, config: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each stored tensor that a parameter holds, with the shard's number if it holds several."""
    if expert := re.fullmatch(r"(.*\.experts\.\d+)\.(\w+)\.weight", name):
        yield f"{expert[1]}.{_EXPERT[expert[2]]}.weight", ()
    elif name.endswith(".conv1d.weight"):
        for shard, part in enumerate("qkv"):
            yield name.replace("conv1d", f"{part}_conv1d"), (shard,)
    elif name.endswith(".in_proj_qkvgfab.weight"):
        full_rank = config.linear_attn_config.get("use_full_rank_gate")
        for shard, part in enumerate((*"qkvg", "f_a", "b") if full_rank else (*"qkvb", "f_a")):
            yield name.replace("in_proj_qkvgfab", f"{part}_proj"), (shard,)
    else:
        yield name, ()


def _is_unused(name: str, config: Any) -> bool:
    """Those for images, and MTP's layers, which are numbered on from the model's."""
    if layer := re.match(r"model\.layers\.(\d+)\.", name):
        return int(layer[1]) >= int(config.num_hidden_layers) or ".rotary_emb." in name
    return name.startswith(("vision_tower.", "mm_projector."))
