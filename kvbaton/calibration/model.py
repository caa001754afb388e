"""A model under `transformers` on the CPU, and what its cache would hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from kvbaton.calibration import checkpoint
from kvbaton.calibration.scales import Geometry
from kvbaton.calibration.windows import Window
from kvbaton.errors import KvbatonError

# By layer number and plane, each [heads, tokens, width].
Planes = dict[tuple[int, str], torch.Tensor]


class Model:
    """Making one is quick. The weights are read by `load`."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self.geometry = Geometry.of(checkpoint.read_json(folder / "config.json"))
        config = self._from_folder(transformers.AutoConfig).get_text_config()
        self.tokenizer = self._from_folder(transformers.AutoTokenizer)
        self.context: int = getattr(config, "max_position_embeddings", None) or 2048
        self.rotary = any(getattr(config, field, None) for field in ("rope_parameters", "rope_theta"))
        self.modules: dict[int, str] = {}  # each layer's attention
        self._latents: dict[int, torch.Tensor] = {}
        self._model: Any = None

    def load(self) -> None:
        self._model, found = self._from_folder(
            transformers.AutoModelForCausalLM,
            dtype=_dtype(self._name, checkpoint.shards(self._folder)),
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := sorted(found["missing_keys"]):  # they would be left random
            raise KvbatonError(f"the files of {self._name} lack {missing[0]}: download the model again")
        for name, module in self._model.named_modules():
            number = checkpoint.layer_number(name)
            if number is not None and name.endswith(("attn", "attention")):
                self.modules.setdefault(number, name)
            elif number is not None and name.endswith(".kv_a_layernorm"):
                # Some versions of `transformers` cache the heads that the latent expands to.
                module.register_forward_hook(lambda _, __, out, n=number: self._latents.update({n: out}))
        if absent := [number for number in range(self.geometry.layers) if number not in self.modules]:
            raise self._unknown_cache(absent[0])

    @torch.inference_mode()
    def planes(self, window: Window) -> Planes:
        """As vLLM caches them: K after its norm and rope, and MLA's latent after its norm."""
        count = len(window.tokens)
        cache = transformers.DynamicCache()
        self._model.base_model(
            input_ids=torch.tensor([window.tokens]),
            position_ids=torch.arange(window.position, window.position + count)[None],
            past_key_values=cache,
            use_cache=True,
        )
        found: Planes = {}
        for number in range(self.geometry.layers):
            for plane, (heads, width) in self.geometry.shapes.items():
                if plane == "latent":
                    values = self._latents.pop(number, None)
                else:
                    held = cache.layers[number] if number < len(cache.layers) else None
                    values = getattr(held, "keys" if plane == "K" else "values", None)
                if values is None or (plane != "latent" and values.shape != (1, heads, count, width)):
                    raise self._unknown_cache(number)
                found[number, plane] = values.reshape(heads, count, -1).float()
                if not found[number, plane].isfinite().all():
                    raise KvbatonError(
                        f"layer {number} of {self._name} has a {plane} that is not finite: check its weights"
                    )
        return found

    def _unknown_cache(self, number: int) -> KvbatonError:
        return KvbatonError(
            f"layer {number} of {self._name} does not cache what its config describes: "
            "choose a model with dense, grouped-query or latent attention in every layer"
        )

    def _from_folder(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._folder, trust_remote_code=False, **options)
        except Exception as error:  # it has no error type of its own
            cause = str(error).strip().partition("\n")[0]
            raise KvbatonError(
                f"transformers cannot load {self._name} ({cause:.300}): check its files, and that "
                f"transformers {transformers.__version__} runs it without code from the checkpoint"
            ) from None


def _dtype(name: str, files: Sequence[Path]) -> torch.dtype | str:
    """fp32 where there is room, since most CPUs only emulate 16 bits."""
    size, free = sum(path.stat().st_size for path in files), psutil.virtual_memory().available
    if size > free:
        raise KvbatonError(
            f"the weights of {name} take {size / 2**30:,.1f} GiB, and this machine has {free / 2**30:,.1f} "
            "GiB of memory free: calibrate on a larger one, or use a checkpoint that has scales of its own"
        )
    return torch.float32 if 4 * size < free else "auto"
