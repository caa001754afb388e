"""What each encoding of a prompt's KV costs in accuracy: `python -m benchmarks.accuracy`.

The model runs in fp32 under `transformers`. The KV of all but the prompt's last token passes through an
encoding, as it would between prefill and decode; `none` and `c8` use the kernels and rules that serve.

KL: the mean divergence from the unsplit model over teacher-forced tokens of Python's manual.
Recall: how many numbers, planted at random depths of the manual, greedy decoding gives back in full.
Resident: the same KL where decode's cache stays quantized, under static scales or as fp8.
"""

import argparse
import random
import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks import resident
from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.wire import DTYPES, GROUP, Lines, Pages
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.layout import TOKEN_MAJOR
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
PASSAGES = ("specialnames", "compound", "types")
KL_PROMPT, FORCED, RECALL_PROMPT = 2048, 128, 4096
RECALL_ROUNDS = 4  # of each passage, with new numbers and depths: in a small sample, one near-tie decides
MOST_OVER_BF16, LEAST_UNDER_FP8 = 3, 50
ANIMALS = "falcon tiger rabbit dolphin spider horse monkey turtle wolf penguin camel shark".split()  # noqa: SIM905

# A prompt's KV as [layer, K or V, head, token, channel], to that of all its tokens but the last.
Encoding = Callable[[torch.Tensor], torch.Tensor]


def through_kernels(name: Any, kv: torch.Tensor) -> torch.Tensor:
    layers, _, heads, tokens, width = kv.shape
    kinds = [(layer, lines) for layer in range(layers) for lines in Lines]

    def paged(cache: torch.Tensor) -> list[Pages]:
        blocks = cache.view(layers, 2, heads, -1, GROUP * width).transpose(2, 3)
        return [Pages(TOKEN_MAJOR.view(blocks[layer, lines], GROUP), lines) for layer, lines in kinds]

    dtype = DTYPES.index(kv.dtype)
    planes = tuple(Plane(str(layer), lines.name, heads, width, lines, dtype) for layer, lines in kinds)
    pieces = [Piece(index, 0, heads, 0, tokens - 1) for index in range(len(planes))]
    runs, size = codec.runs(Shard(planes, 0, 1), pieces, Format(name, (dtype,) * len(planes), tokens))
    table, wire = np.arange(tokens // GROUP), torch.empty(size, dtype=torch.uint8)
    received = torch.full_like(kv, float("nan"))
    if not CpuKernels(paged(kv)).pack(runs, table, wire):
        raise RuntimeError("the model's KV is not finite")
    CpuKernels(paged(received)).unpack(runs, table, wire)
    return received[:, :, :, :-1]


def through_cast(dtype: torch.dtype, kv: torch.Tensor) -> torch.Tensor:
    return kv[:, :, :, :-1].to(dtype).float()


ENCODINGS: dict[str, Encoding] = {
    "none": partial(through_kernels, "none"),
    "bf16": partial(through_cast, torch.bfloat16),
    "c8": partial(through_kernels, "c8"),
    "fp8": partial(through_cast, torch.float8_e4m3fn),
}


class Model:
    def __init__(self, name: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self._tokenizer = AutoTokenizer.from_pretrained(name)

    def tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def prefill(self, tokens: list[int], keep: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens' KV, and the logprobs after each of the last `keep`."""
        output = self._model(torch.tensor([tokens]), logits_to_keep=keep)
        kv = torch.stack([torch.cat([layer.keys, layer.values]) for layer in output.past_key_values.layers])
        return kv, output.logits[0].double().log_softmax(-1)

    def resume(self, kv: torch.Tensor, tokens: list[int]) -> torch.Tensor:
        """The logprobs after each of `tokens`, which follow those of `kv`."""
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(kv):
            cache.update(keys[None], values[None], layer)
        logits: torch.Tensor = self._model(torch.tensor([tokens]), past_key_values=cache).logits
        return logits[0].double().log_softmax(-1)


def mean_kl(model: Model) -> dict[str, float]:
    found = dict.fromkeys(ENCODINGS, 0.0)
    for passage in PASSAGES:
        tokens = model.tokens(topics[passage])[: KL_PROMPT - 1 + FORCED]
        kv, unsplit = model.prefill(tokens, FORCED)
        for name, encode in ENCODINGS.items():
            split = model.resume(encode(kv[:, :, :, :KL_PROMPT].contiguous()), tokens[KL_PROMPT - 1 :])
            found[name] += float((unsplit.exp() * (unsplit - split)).sum(-1).mean()) / len(PASSAGES)
    return found


def margins(model: Model) -> dict[str, list[float]]:
    """For each fact, the least lead in logprob that a token of the answer has over every other token.

    Greedy decoding recalls the fact exactly when that is positive.
    """
    # Two heads swapped is a broken hand-over: it shows that the answers come from the prompt's KV.
    encodings = ENCODINGS | {"heads swapped": lambda kv: kv[:, :, [1, 0, *range(2, kv.shape[2])], :-1]}
    found: dict[str, list[float]] = {name: [] for name in encodings}
    chance = random.Random(0)
    for passage in PASSAGES * RECALL_ROUNDS:
        facts = [
            (
                model.tokens(f"\n\nThe secret number of the {animal} is"),
                model.tokens(f" {chance.randrange(1000, 10000)}"),
            )
            for animal in ANIMALS
        ]
        planted = [question + answer + model.tokens(".\n\n") for question, answer in facts]
        prompt = model.tokens(topics[passage])[: RECALL_PROMPT - sum(map(len, planted))]
        depths = chance.sample(range(1, len(prompt)), len(planted))
        for depth, fact in sorted(zip(depths, planted, strict=True), reverse=True):
            prompt[depth:depth] = fact
        kv, _ = model.prefill(prompt, 1)
        for name, encode in encodings.items():
            received = encode(kv)
            for question, answer in facts:
                logprobs = model.resume(received, prompt[-1:] + question + answer[:-1])[-len(answer) :]
                right = torch.tensor(answer)[:, None]
                rivals = logprobs.scatter(1, right, -torch.inf).amax(1, keepdim=True)
                found[name].append(float((logprobs.gather(1, right) - rivals).min()))
    return found


def report_recall(found: dict[str, list[float]]) -> bool:
    leads = {name: np.array(values) for name, values in found.items()}
    none = leads["none"]
    print(
        f"| KV | recalled of {len(none)} | mean change of lead | facts that flip: lead with none, then here |"
    )
    print("|---" * 4 + "|")
    for name, lead in leads.items():
        flips = [
            f"{old:+.3f} to {new:+.3f}" for old, new in zip(none, lead, strict=True) if (old > 0) != (new > 0)
        ]
        listed = ", ".join(flips) if len(flips) <= 6 else len(flips)
        print(f"| {name} | {(lead > 0).sum()} | {np.abs(lead - none).mean():.3f} | {listed} |")
    print("\nTarget: as many with c8 as with none, which must get most of them\n")
    return bool((leads["c8"] > 0).sum() >= (none > 0).sum() > len(none) / 2)


def report_resident() -> bool:
    rows = {name: resident.mean_kl(name, PASSAGES) for name in MODELS}
    print(f"| model | {' | '.join(rows[MODELS[0]])} | fp8 / C8 |\n" + "|---" * 5 + "|")
    for name, kl in rows.items():
        print(
            f"| {name} | {' | '.join(f'{mean:.1e}' for mean in kl.values())} | {kl['fp8'] / kl['C8']:.1f} |"
        )
    print("\nTarget: a resident C8 cache below fp8, however it is rounded\n")
    return all(mean < kl["fp8"] for kl in rows.values() for label, mean in kl.items() if label != "fp8")


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=("kl", "recall", "resident", "rules"), help="rules, for scales, runs only if named"
    )
    only = parser.parse_args().only
    if only == "rules":
        resident.compare_rules(MODELS[0])
        return 0
    met = True
    if only in (None, "kl"):
        print(f"| model | {' | '.join(ENCODINGS)} | c8 / bf16 | fp8 / c8 |\n" + "|---" * 7 + "|")
        for name in MODELS:
            kl = mean_kl(Model(name))
            over, under = kl["c8"] / kl["bf16"], kl["fp8"] / kl["c8"]
            met &= over <= MOST_OVER_BF16 and under >= LEAST_UNDER_FP8
            print(
                f"| {name} | {' | '.join(f'{mean:.1e}' for mean in kl.values())} | {over:.2f} | {under:.0f} |"
            )
        print(f"\nTargets: c8 / bf16 at most {MOST_OVER_BF16}, fp8 / c8 at least {LEAST_UNDER_FP8}\n")
    if only in (None, "resident"):
        met &= report_resident()
    if only in (None, "recall"):
        met &= report_recall(margins(Model(MODELS[0])))
    print("met" if met else "MISSED")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
