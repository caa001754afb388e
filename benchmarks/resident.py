"""What a decode cache that stays quantized costs in accuracy. `benchmarks.accuracy` runs these.

Prefill computes the prompt in floats. All that decode then attends to is stored: the prompt, its first tokens
included, and each token that decode adds.
"""

import inspect
import tempfile
import textwrap
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvbaton.calibration import calibrate, checkpoint, measure, scales, store, windows
from kvbaton.calibration.model import Model
from kvbaton.kernels.reference import quantize
from kvbaton.protocol.calibration import DEFAULT_TOKENS, Source

PROMPT, FORCED = 2048, 128

# One layer's K or V as [1, head, token, channel], to what the cache gives back.
Store = Callable[[measure.Key, torch.Tensor], torch.Tensor]


def cast(dtype: torch.dtype, _: measure.Key, values: torch.Tensor) -> torch.Tensor:
    return values.to(dtype).float()


def static(
    found: Mapping[measure.Key, torch.Tensor], dtype: torch.dtype, key: measure.Key, values: torch.Tensor
) -> torch.Tensor:
    """`dtype` is the engine's, in which it multiplies."""
    scale = found[key][:, None]
    return quantize(values, scale.to(dtype).reciprocal()) * scale


class _Cache(DynamicCache):
    def __init__(self, stored: Store) -> None:
        super().__init__()
        self._stored = stored

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *args: Any, **more: Any) -> Any:
        return super().update(
            self._stored((layer, "K"), keys), self._stored((layer, "V"), values), layer, *args, **more
        )


def divergences(
    name: str, stores: Mapping[str, Store], texts: list[tuple[str, bool]]
) -> dict[str, list[float]]:
    """Mean KL for each text. One whose flag is set is placed at the far end of the model's context."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    found: dict[str, list[float]] = {label: [] for label in stores}
    length, split = PROMPT - 1 + FORCED, PROMPT - 1
    for text, late in texts:
        tokens = torch.tensor([tokenizer.encode(text, add_special_tokens=False, verbose=False)[:length]])
        positions = torch.arange(length)[None] + (model.config.max_position_embeddings - length) * late
        whole = model(tokens, position_ids=positions, logits_to_keep=FORCED)
        unsplit = whole.logits[0].double().log_softmax(-1)
        for label, stored in stores.items():
            cache = _Cache(stored)
            for number, layer in enumerate(whole.past_key_values.layers):
                cache.update(layer.keys[:, :, :split], layer.values[:, :, :split], number)
            logits = model(tokens[:, split:], position_ids=positions[:, split:], past_key_values=cache).logits
            gap = unsplit - logits[0].double().log_softmax(-1)
            found[label].append(float((unsplit.exp() * gap).sum(-1).mean()))
    return found


def mean_kl(name: str, passages: tuple[str, ...]) -> dict[str, float]:
    """Under the scales that `kvbaton calibrate` writes by default, read back from its file."""
    folder = store.model_folder(Source(name))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "scales.safetensors")
        calibrate.calibrate(name, folder, windows.built_in(), DEFAULT_TOKENS, path)
        layers = scales.load(path, scales.Geometry.of(checkpoint.read_json(folder / "config.json")))
    found = {(number, plane): layer.scales[plane] for number, layer in layers.items() for plane in "KV"}
    stores: dict[str, Store] = {
        "C8": partial(static, found, torch.float32),
        "C8, rounded in bf16": partial(static, found, torch.bfloat16),
        "fp8": partial(cast, torch.float8_e4m3fn),
    }
    each = divergences(name, stores, [(topics[passage], False) for passage in passages])
    return {label: sum(values) / len(values) for label, values in each.items()}


def compare_rules(name: str) -> None:
    """On other text than `mean_kl`'s, so that the rule is not fitted to the figure."""
    model = Model(name, store.model_folder(Source(name)))
    model.load()

    def seen(*, rotary: bool) -> list[dict[measure.Key, torch.Tensor]]:
        drawn, _ = windows.draw(
            windows.built_in(), model.tokenizer, DEFAULT_TOKENS, model.context, rotary=rotary
        )
        return [model.planes(window) for window in drawn]

    def rule(peaks: Mapping[measure.Key, torch.Tensor], headroom: float = measure.HEADROOM) -> Store:
        found = {key: measure.scale_for(key[1], peak, headroom) for key, peak in peaks.items()}
        return partial(static, found, torch.float32)

    spread = seen(rotary=True)
    peaks = measure.peaks(spread)
    joined = {key: torch.cat([planes[key] for planes in spread], 1).abs() for key in peaks}
    later = ({key: values[:, 1:] for key, values in planes.items()} for planes in spread)
    stores = {
        "99.9th percentile": rule({key: values.quantile(0.999, 1) for key, values in joined.items()}, 1),
        **{f"largest x {headroom}": rule(peaks, headroom) for headroom in (1, 1.1, 1.25, 1.5, 2)},
        "without first tokens": rule(measure.peaks(later)),
        "all text at position 0": rule(measure.peaks(seen(rotary=False))),
        "fp8": partial(cast, torch.float8_e4m3fn),
    }
    licence = Path(__file__).parents[1].joinpath("LICENSE").read_text()
    texts = {
        "licence": (licence, False),
        "code": (inspect.getsource(textwrap), False),
        "manual, at the context's end": (topics["formatstrings"], True),
    }
    print(f"| rule | {' | '.join(texts)} | mean |\n" + "|---" * (len(texts) + 2) + "|")
    for label, values in divergences(name, stores, list(texts.values())).items():
        print(f"| {label} | {' | '.join(f'{kl:.1e}' for kl in (*values, sum(values) / len(values)))} |")
