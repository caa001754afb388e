"""The rule that turns a cache's values into scales, and what those scales cost on other values."""

from collections.abc import Iterable, Mapping

import torch

from kvbaton.protocol.calibration import Cost

Key = tuple[int, str]  # a layer's number, and one of its planes

# Room above the largest value seen, for text that was not. docs/performance.md compares it with other rules.
HEADROOM = 1.1
_SMALLEST = 2.0**-14  # an engine in fp16 must be able to hold a scale and its reciprocal


def peaks(windows: Iterable[Mapping[Key, torch.Tensor]]) -> dict[Key, torch.Tensor]:
    """Of values [heads, tokens, width], the largest magnitudes [heads, width].

    First tokens count like any other. Attention leans on them, and leaving them out gains nothing.
    """
    found: dict[Key, torch.Tensor] = {}
    for planes in windows:
        for key, values in planes.items():
            peak = values.abs().amax(1)
            found[key] = torch.maximum(found.get(key, peak), peak)
    return found


def scale_for(plane: str, peak: torch.Tensor, headroom: float = HEADROOM) -> torch.Tensor:
    """Rounded to bf16, to which vllm-ascend casts it, so that every engine has the same scale."""
    if plane == "latent":
        peak = peak.amax().reshape(1, 1)
    return (peak * headroom / 127).clamp(min=_SMALLEST).bfloat16().float()


def costs(windows: Iterable[Mapping[Key, torch.Tensor]], scales: Mapping[Key, torch.Tensor]) -> list[Cost]:
    sums = {key: torch.zeros(4, dtype=torch.float64) for key in scales}
    for planes in windows:
        for key, values in planes.items():
            scale = scales[key][:, None]
            steps = (values * scale.reciprocal()).round()
            stored = steps.clamp(-128, 127)
            terms = (torch.ones_like(values), stored != steps, values**2, (stored * scale - values) ** 2)
            sums[key] += torch.stack([term.sum(dtype=torch.float64) for term in terms])
    found = []
    for key, total in sums.items():
        count, clipped, signal, noise = total.tolist()
        found.append(Cost(*key, clipped / count, (noise / (signal or 1)) ** 0.5))
    return found
