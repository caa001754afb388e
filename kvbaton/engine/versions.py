"""All that differs between the releases of vLLM that kvbaton runs on.

Nothing here goes by a release's number, since those between the tested ones have some changes and not others.
Importing this module refuses a release outside the range.
"""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import vllm

from kvbaton.kv_transfer.groups import Group
from kvbaton.spec.versions import release

release(vllm.__version__)

# The kinds of cache that kvbaton carries.
FULL, MLA = "full attention", "multi-head latent attention (MLA)"
SLIDING, RECURRENT = "sliding-window attention", "recurrent state"

_COMPRESSED = "compressed attention, as in DeepSeek V4"
# By a word in a class's name. Up to 0.32 a layer's spec tells its kind, and in 0.35 its group's manager does.
_KINDS = {
    "SlidingWindowMLA": _COMPRESSED,
    "CircularBuffer": _COMPRESSED,
    "SlidingWindow": SLIDING,
    "ChunkedLocal": "chunked local attention",
    "Mamba": RECURRENT,
    "CrossAttention": "cross-attention",
    "HiddenState": "hidden states",
}
_FULL_SPECS, _FULL_MANAGER = ("FullAttentionSpec", "AttentionSpec"), "FullAttentionManager"


@dataclass(frozen=True)
class CacheLayer:
    spec: Any  # vLLM's, with the block size, head size and dtype
    kind: str  # one of the four above, or another in the field's words, or failing that by its class's name
    group: int


def cache_layers(cache_config: Any) -> dict[str, CacheLayer]:
    """Every layer that has a cache, by name."""
    return {
        name: CacheLayer(spec, kind_of(spec, _manager(group)), index)
        for index, group in enumerate(cache_config.kv_cache_groups)
        for name, spec in _specs(group).items()
    }


def cache_groups(cache_config: Any, drafts: int = 0) -> tuple[Group, ...]:
    """`drafts` is the number of speculative tokens, each of which takes a recurrent state of its own."""
    groups = []
    for group in cache_config.kv_cache_groups:
        if hasattr(group, "manager_config"):  # 0.35
            rules, name, size = group.manager_config.params, _manager(group), group.block_size
        else:
            rules = next(iter(_specs(group).values()), group.kv_cache_spec)
            name, size = type(rules).__name__, rules.block_size
        # With its hybrid manager off, vLLM keeps a window's every token, and so must we.
        window = rules.sliding_window if "SlidingWindow" in name else 0
        # One more state while it moves to the next block.
        groups.append(Group(size, window, 2 + drafts if "Mamba" in name else 0))
    return tuple(groups)


def _specs(group: Any) -> dict[str, Any]:
    specs: dict[str, Any] | None = getattr(group, "kv_cache_specs", None)
    if specs is None:
        shared = group.kv_cache_spec
        specs = getattr(shared, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, shared)
    return specs


def _manager(group: Any) -> str:
    return str(group.manager_cls.__name__) if hasattr(group, "manager_cls") else _FULL_MANAGER


def kind_of(spec: Any, manager: str = _FULL_MANAGER) -> str:
    """See `CacheLayer`. In 0.35, a spec alone does not tell whether its attention is windowed."""
    name = type(spec).__name__
    is_latent = any(base.__name__ == "MLAAttentionSpec" for base in type(spec).__mro__)
    ratio = max(getattr(spec, field, 1) for field in ("tokens_per_state", "compress_ratio"))
    if ratio > 1 or getattr(spec, "model_version", None) == "deepseek_v4":
        return _COMPRESSED
    for word, kind in _KINDS.items():
        if word in name or word in manager:
            return "MLA in a sliding window" if is_latent and kind == SLIDING else kind
    if manager != _FULL_MANAGER:
        return manager
    if getattr(spec, "attention_chunk_size", None):
        return _KINDS["ChunkedLocal"]
    if getattr(spec, "non_causal", False):
        return "non-causal attention"
    # The exact class, since vLLM's other kinds are mostly subclasses of these.
    return MLA if is_latent else FULL if name in _FULL_SPECS else name


def cut_prompt(request: Any, tokens: int, cache_config: Any, config: Any) -> None:
    """Make a request that has not been scheduled end after so many tokens."""
    for field in ("prompt_token_ids", "_all_token_ids", "prompt_is_token_ids"):
        if (values := getattr(request, field, None)) is not None:
            del values[tokens:]
    if request.prompt_embeds is not None:
        request.prompt_embeds = request.prompt_embeds[:tokens]
    request.num_prompt_tokens = tokens
    if hasattr(request, "truncate_block_hashes"):  # 0.35
        request.truncate_block_hashes(cache_config.hash_block_size, config.num_hash_lookahead_tokens)


def kv_heads_of_layer(model: Any, number: int) -> int:
    """Later releases know of models whose layers differ in this."""
    layers: Any = getattr(model, "model_arch_config", None)
    return int(
        layers[number].total_num_kv_heads
        if hasattr(layers, "__getitem__")
        else model.get_total_num_kv_heads()
    )


def draft_lookahead(config: Any) -> int:
    """How many tokens past its own a drafter's KV depends on."""
    return int(getattr(config, "num_prefill_lookahead_tokens", 1))


def peer_hit_source() -> Any:
    """How vLLM's metrics label tokens from another engine. 0.30 has no such label."""
    module = _first("vllm.v1.metrics.cache_hit_source")
    return module and module.CacheHitSource.P2P


def prompt_tokens(request: Any) -> list[int] | None:
    """0.35 keeps them in an array. None for a prompt of embeddings."""
    tokens = request.prompt_token_ids
    return None if tokens is None else list(tokens)


def heed_connector(request: Any) -> bool:
    """Make the scheduler take a connector's answer about a request. True if it was going to ignore it.

    It does that where the prompt must be computed, as for prompt logprobs.
    """
    if hasattr(request, "prefix_cache_hit_limit"):  # 0.35
        ignored, request.prefix_cache_hit_limit = request.prefix_cache_hit_limit is not None, None
    else:
        ignored, request.skip_reading_prefix_cache = request.skip_reading_prefix_cache, False
    return bool(ignored)


def cpu_runner() -> Any:
    """The class of the CPU's first-generation model runner, or None in 0.35, which has only the second."""
    module = _first("vllm.v1.worker.cpu_model_runner")
    return module and module.CPUModelRunner


def server_arguments(argv: list[str] | None = None) -> Any:
    """Parse and check flags as vLLM's own server does, and set up the process as it would."""
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = _first("vllm.entrypoints.launchers.cli_args", "vllm.entrypoints.common.cli_args")
    startup = _first("vllm.entrypoints.common.startup", "vllm.entrypoints.serve.utils.api_utils")
    assert flags
    assert startup
    startup.cli_env_setup()
    args = flags.make_arg_parser(FlexibleArgumentParser()).parse_args(argv)
    if configure := getattr(import_module("vllm.logger"), "configure_logging_from_args", None):  # not in 0.30
        configure(args)
    flags.validate_parsed_serve_args(args)
    return args


def _first(*names: str) -> ModuleType | None:
    """The first of these modules that this release has."""
    for name in names:
        if find_spec(name.rpartition(".")[0]) and find_spec(name):
            return import_module(name)
    return None
