"""What kind of cache each role keeps, given the spec and what the checkpoint says of itself."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.flags import flag_value, has_flag
from kvbaton.spec.speculation import FLAG as SPECULATION_FLAG
from kvbaton.spec.speculation import has_draft, speculation

# Names a scale file, or a checkpoint's folder. A decode engine on a CPU keeps a C8 cache only when it is set.
SCALES_VARIABLE = "KVBATON_C8_SCALES"

# ModelSlim's list of a checkpoint's tensors and their quantization, which vllm-ascend goes by.
DESCRIPTION = "quant_model_description.json"
# Its entry that turns each kind of static C8 on.
SWITCHES = {"grouped": ("kv_cache_type", "C8"), "latent": ("fa_quant_type", "FAKQuant")}
# The file by which decode's view of a checkpoint differs from prefill's.
ADDED_SCALES = "kvbaton-scales.safetensors"

DTYPE_FLAG = "--kv-cache-dtype"
_SKIP_FLAG = "--kv-cache-dtype-skip-layers"
_SCALE_KEY = re.compile(r"\.([0-9]{1,6})\..*(?:k_proj\.kv_cache_scale|fa_k\.scale)$")
_NZ_TOKENS = 32
_LOAD_FORMATS = (None, "auto", "hf", "safetensors")


@dataclass(frozen=True)
class Checkpoint:
    """The default stands for one that has not been read."""

    attention: Literal["grouped", "latent", "sparse"] = "grouped"
    c8: bool = False  # whether its description asks for an int8 cache
    quantization: str | None = None  # of its weights, by vLLM's name for the method
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    folder: str | None = None  # once its scales are checked: where it is on this machine, with them
    scaled: frozenset[int] = frozenset()  # the layers for which its description lists scales

    @classmethod
    def of(cls, config: Mapping[str, Any], description: Mapping[str, Any]) -> Self:
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        attention: Literal["grouped", "latent", "sparse"] = "grouped"
        if text.get("kv_lora_rank"):
            attention = "sparse" if "index_topk" in text else "latent"
        switches = SWITCHES.values() if attention == "sparse" else [SWITCHES[attention]]
        quantization = "ascend" if description else None
        if isinstance(stated := config.get("quantization_config"), dict):
            quantization = str(stated.get("quant_method") or "ascend")
        c8 = any(description.get(key) == value for key, value in switches)
        scaled = frozenset(int(found[1]) for key in description if (found := _SCALE_KEY.search(key)))
        return cls(attention, c8, quantization, config, scaled=scaled)


UNREAD = Checkpoint()


def needs_scales(spec: Spec, role: Role, checkpoint: Checkpoint) -> bool:
    """Whether the role's cache is int8 under static scales. Sparse MLA's C8 makes its own as it goes."""
    if role != "decode" or checkpoint.attention == "sparse":
        return False
    if checkpoint.attention == "latent" and not spec.has_connector:
        return False  # vllm-ascend quantizes the latent only on an engine that receives it
    if spec.decode.kv_cache == "c8":
        return True
    overridden = flag_value(spec.args_of(role), DTYPE_FLAG) not in (None, "int8")
    # Upstream's connector copies bytes, and quantizes nothing on the way.
    return checkpoint.c8 and not overridden and not spec.kv_transfer.is_upstream


def cache_dtype(spec: Spec, role: Role, checkpoint: Checkpoint) -> str | None:
    """The value of `--kv-cache-dtype` that the role needs."""
    if spec.accelerator != "ascend":
        return None
    if checkpoint.attention == "sparse":
        return "int8" if checkpoint.c8 else None
    # Without it MLA's decode stays in floats, and graphs read a grouped-query int8 cache as floats.
    # With it, all of prefill's cache would be int8.
    return "int8" if needs_scales(spec, role, checkpoint) else None


def cache_flags(spec: Spec, role: Role, checkpoint: Checkpoint) -> tuple[str, ...]:
    """`cache_dtype`, unless the user has chosen. Alone, it would also reach layers with no scales."""
    theirs, dtype = spec.args_of(role), cache_dtype(spec, role, checkpoint)
    if dtype is None or has_flag(theirs, DTYPE_FLAG):
        return ()
    flags: tuple[str, ...] = (DTYPE_FLAG, dtype)
    if has_draft(theirs) and "mtp" not in str(speculation(theirs)["method"]):
        # Its layers have no scales, and only its own config tells how many they are.
        flags = (*flags, SPECULATION_FLAG, '{"kv_cache_dtype": "auto"}')
    if checkpoint.attention == "sparse" or has_flag(theirs, _SKIP_FLAG):
        return flags
    text = checkpoint.config.get("text_config") or checkpoint.config
    layers, drafts = (
        count if isinstance(count := text.get(name), int) else 0
        for name in ("num_hidden_layers", "num_nextn_predict_layers")
    )
    scaled = checkpoint.scaled if checkpoint.c8 else range(layers)
    cached = range(layers + drafts * bool(speculation(theirs)))
    floats = [str(layer) for layer in cached if layer not in scaled]
    return *flags, *((_SKIP_FLAG, *floats) if floats else ())


def cache_env(spec: Spec, role: Role, checkpoint: Checkpoint) -> dict[str, str]:
    if spec.accelerator not in (None, "cpu"):
        return {}
    if not needs_scales(spec, role, checkpoint):
        return {SCALES_VARIABLE: ""}  # whatever the caller's own environment holds
    scales = spec.decode.kv_scales
    return {SCALES_VARIABLE: scales.path if scales else spec.model}


def model_to_load(spec: Spec, checkpoint: Checkpoint) -> str:
    added = spec.accelerator == "ascend" and spec.decode.kv_scales
    return checkpoint.folder if added and checkpoint.folder else spec.model


def check_cache(spec: Spec, checkpoint: Checkpoint) -> None:
    """Refuses a decode cache that would silently stay in floats, or fail once the weights have loaded."""
    model, args = spec.model, spec.args_of("decode")
    stated = flag_value(args, DTYPE_FLAG)
    if checkpoint.c8 and spec.accelerator != "ascend":
        raise KvbatonError(
            f"{model} has C8 scales among its weights, which only vllm-ascend can load: serve the float "
            "model that it was made from. On a CPU, --decode-kv-scales may name this checkpoint's folder"
        )
    static, block = needs_scales(spec, "decode", checkpoint), flag_value(args, "--block-size") or ""
    if static and spec.accelerator == "ascend" and block.isdecimal() and int(block) % _NZ_TOKENS:
        raise KvbatonError(
            f"--block-size is {block}, but NZ cuts a C8 cache into tiles of {_NZ_TOKENS}: remove the flag"
        )
    if spec.decode.kv_cache == "auto":
        if static and spec.has_connector and spec.kv_transfer.codec != "c8":
            raise KvbatonError(
                f"{model} asks for a C8 cache on decode, which codec none cannot fill: use codec c8"
            )
        return
    if spec.accelerator == "cuda":
        raise KvbatonError("decode.kvCache c8 has no attention kernel on cuda: set it to auto")
    if checkpoint.attention != "grouped" and spec.accelerator != "ascend":
        raise KvbatonError(
            f"{model} uses MLA, whose C8 cache runs only on ascend: set decode.kvCache to auto"
        )
    if checkpoint.attention == "latent" and not spec.has_connector:
        raise KvbatonError(
            f"{model} uses MLA, whose C8 cache needs a prefill engine: set decode.kvCache to auto, or split"
        )
    if checkpoint.attention == "sparse":
        # Prefill's pods are not told of decode.kvCache, so that a change to it leaves them running.
        if spec.decode.kv_scales or (stated or cache_dtype(spec, "decode", checkpoint)) != "int8":
            raise KvbatonError(
                f"{model} uses sparse MLA, whose C8 takes no scales and is the same on both roles: in place "
                f"of decode.kvCache and kvScales, add {DTYPE_FLAG} int8 to the shared engineArgs"
            )
        return
    if stated not in (None, cache_dtype(spec, "decode", checkpoint) or "auto"):
        raise KvbatonError(f"decode.kvCache is c8, but decode has {DTYPE_FLAG} {stated}: remove one of them")
    if spec.decode.kv_scales and checkpoint.c8:
        raise KvbatonError(f"{model} has scales of its own: remove decode.kvScales (--decode-kv-scales)")
    if spec.accelerator == "ascend":
        _check_loader(spec, checkpoint)


def _check_loader(spec: Spec, checkpoint: Checkpoint) -> None:
    args = ["--quantization" if arg == "-q" else arg for arg in spec.args_of("decode")]
    method = flag_value(args, "--quantization") or checkpoint.quantization
    if method not in (None, "ascend"):
        raise KvbatonError(
            f"{spec.model} is quantized by {method}, and vllm-ascend loads C8 scales only beside float or "
            "ModelSlim weights: use such a checkpoint, or set decode.kvCache to auto"
        )
    if checkpoint.attention == "latent" and checkpoint.quantization is None:
        raise KvbatonError(
            f"{spec.model} has float weights, and vllm-ascend fills MLA's int8 cache only from int8 ones: "
            "use a ModelSlim W8A8 checkpoint, or set decode.kvCache to auto"
        )
    if spec.decode.kv_scales and (form := flag_value(args, "--load-format")) not in _LOAD_FORMATS:
        raise KvbatonError(f"--load-format {form} might not load decode.kvScales: remove the flag")
