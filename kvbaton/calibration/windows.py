"""From samples of text to the runs of tokens that a model is measured on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from jinja2 import TemplateError

from kvbaton.errors import KvbatonError
from kvbaton.protocol.calibration import FEWEST_TOKENS, Chat, Sample

BUILT_IN = Path(__file__).with_name("sample.yaml")
WINDOW = 512  # tokens
_PIECE = 2048  # characters. A long text is drawn from in pieces, and only those drawn are tokenized.
_HELD_OUT = 5  # one window in this many
_FEWEST_PLACES = 32  # at which rope's angles are sampled


@dataclass(frozen=True)
class Window:
    tokens: tuple[int, ...]
    position: int  # of its first token


def built_in() -> list[Sample]:
    entries = yaml.safe_load(BUILT_IN.read_bytes())
    return [entry if isinstance(entry, str) else entry["messages"] for entry in entries]


def draw(
    samples: Sequence[Sample], tokenizer: Any, most_tokens: int, context: int, *, rotary: bool
) -> tuple[list[Window], list[Window]]:
    """The windows to measure, and others to judge the scales on. The draw is the same every time."""
    runs: dict[tuple[int, ...], None] = {}  # a repeat could be both measured and held out
    total = 0
    for run in _runs(samples, tokenizer, min(WINDOW, context)):
        if total >= most_tokens:
            break
        if (run := run[: most_tokens - total]) not in runs:
            runs[run] = None
            total += len(run)
    if total < FEWEST_TOKENS:
        raise KvbatonError(
            f"the text has {total:,} tokens without its repeats, and scales need {FEWEST_TOKENS:,}: "
            "give more, or leave out --text to use the built-in sample"
        )
    held_out = list(runs)[1::_HELD_OUT]
    measured = [run for index, run in enumerate(runs) if index % _HELD_OUT != 1]
    while rotary and len(measured) < _FEWEST_PLACES:
        measured.remove(longest := max(measured, key=len))
        measured += [longest[: len(longest) // 2], longest[len(longest) // 2 :]]
    reach = context if rotary else 0
    return _spread(measured, reach), _spread(held_out, reach)


def _runs(samples: Sequence[Sample], tokenizer: Any, longest: int) -> Iterator[tuple[int, ...]]:
    chance = random.Random(0)
    pieces: list[Sample] = []
    for sample in samples:
        pieces += _pieces(sample) if isinstance(sample, str) else [sample]
    chance.shuffle(pieces)
    for piece in pieces:
        # A template writes the tokens that open a sequence itself.
        templated = not isinstance(piece, str) and bool(tokenizer.chat_template)
        text = piece if isinstance(piece, str) else _rendered(piece, tokenizer)
        tokens = tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
        count = -(-len(tokens) // longest)
        for index in range(count):
            yield tuple(tokens[len(tokens) * index // count : len(tokens) * (index + 1) // count])


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]


def _rendered(chat: Chat, tokenizer: Any) -> str:
    if tokenizer.chat_template:
        try:
            return str(tokenizer.apply_chat_template(chat, tokenize=False))
        except TemplateError:  # some templates know no system role, or insist that turns alternate
            pass
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in chat)


def _spread(runs: Sequence[tuple[int, ...]], context: int) -> list[Window]:
    """Rope turns each pair of K's channels by its position, and the slow pairs only over thousands of tokens.

    It leaves attention within a window as it is, so windows placed all along the context show those turns
    at no cost. Even steps would catch some pair at the same angle every time.
    """
    chance, last = random.Random(0), len(runs) - 1
    shares = [0, *((index + chance.random()) / (last - 1) for index in range(last - 1)), 1]
    return [
        Window(run, int(max(0, context - len(run)) * share)) for run, share in zip(runs, shares, strict=False)
    ]
