"""Digests of what a cache's values depend on: the model's, taken once, and each request's."""

import hashlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from kvbaton.engine import determinism
from kvbaton.engine.versions import draft_lookahead, prompt_tokens
from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility
from kvbaton.protocol.messages import Prompt
from kvbaton.spec.cache import ADDED_SCALES

# Fields of a model's config that users override, and that change KV while the weights stay the same.
_SETTINGS = ("architectures", "rope_parameters", "rope_scaling", "rope_theta", "rms_norm_eps")
# The first pattern that matches is used, since a folder may hold the same weights in several formats.
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.pt", "*.gguf")
_SAMPLES, _SAMPLE_BYTES = 512, 4096


def compatibility(config: Any, geometry: str, protocol: int | str = PROTOCOL_VERSION) -> Compatibility:
    model = config.model_config
    weights = _weights(model, config.load_config)
    name, settings = model.served_model_name, settings_of(model)
    return Compatibility(protocol, name, geometry, settings, weights, determinism.is_on())


def drafter(config: Any, geometry: str) -> str:
    """All that a drafter's KV depends on, beside the model's. `geometry` is that of its planes."""
    speculation = config.speculative_config
    model = speculation.draft_model_config
    weights = _weights(model, config.load_config)
    return _digest([speculation.method, draft_lookahead(config), geometry, settings_of(model), weights])


def _weights(model: Any, load: Any) -> str:
    if load.load_format == "dummy":
        return "dummy"
    files = _weight_files(model.model, model.revision, load.download_dir)
    return sample_weights(files) if files else f"{model.model}@{model.revision}"


def weights_folder(config: Any) -> Path | None:
    """None unless the engine loads weights from this machine's files."""
    model, load = config.model_config, config.load_config
    files = _weight_files(model.model, model.revision, load.download_dir)
    return files[0].parent if files and load.load_format != "dummy" else None


def settings_of(model: Any) -> str:
    settings = {name: getattr(model.hf_text_config, name, None) for name in _SETTINGS}
    rope = settings["rope_parameters"] or {}
    if rope.get("rope_type") == "longrope":
        # vLLM picks the long or the short factors for every position, by the engine's own maximum length.
        original = getattr(model.hf_text_config, "original_max_position_embeddings", 0)
        settings["long"] = model.max_model_len > rope.get("original_max_position_embeddings", original)
    # That name says only that a description lies beside the weights, as it does wherever scales were added.
    return _digest([None if model.quantization == "ascend" else model.quantization, settings])


def sample_weights(files: list[Path]) -> str:
    """A digest of evenly spaced samples. Reading whole files would add minutes to a large model's start."""
    digest = hashlib.sha256()
    samples = max(8, _SAMPLES // len(files))
    for path in files:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            for index in range(samples):
                file.seek(size * index // samples)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def prompt_of(request: Any) -> Prompt:
    tokens = f"{request.num_prompt_tokens} tokens, {_digest(prompt_tokens(request))}"
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features]
    if request.prompt_embeds is not None:
        embeds = request.prompt_embeds.float().contiguous().view(torch.uint8).numpy()
        media.append((hashlib.sha256(embeds).hexdigest(), 0))
    adapter = request.lora_request.lora_name if request.lora_request else ""
    return Prompt(tokens, adapter, _digest(media), _digest(request.cache_salt))


def _weight_files(model: str, revision: str | None, download_dir: str | None) -> list[Path]:
    folder = Path(model)
    if folder.is_file():
        return [folder]
    if not folder.is_dir():
        for name in ("model.safetensors", "model.safetensors.index.json", "config.json"):
            found = huggingface_hub.try_to_load_from_cache(model, name, download_dir, revision)
            if isinstance(found, str):
                folder = Path(found).parent
                break
    found_by = (sorted(set(folder.glob(pattern)) - {folder / ADDED_SCALES}) for pattern in _WEIGHTS)
    return next(filter(None, found_by), [])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
