"""Seeded prompts, each with its greedy answer from one plain vLLM engine."""

import dataclasses
import itertools
import json
import random
import uuid
from pathlib import Path

from tests.engines import MODEL, call

ANSWER_TOKENS = 48
# Batching and chunking move a logprob by less than 0.002, so no step of these answers can flip.
MARGIN = 0.005
_TRIES = 50


@dataclasses.dataclass(frozen=True)
class Baseline:
    chat: bool
    prompt: str
    prompt_tokens: int
    pieces: tuple[str, ...]  # the text of each token of the answer


class Baselines:
    """Random weights tend to repeat a token whatever the prompt, so only telling answers are kept."""

    def __init__(self, engine):
        self._url = engine.url
        vocabulary = json.loads(Path(engine.folder, "tokenizer.json").read_text())["model"]["vocab"]
        self._words = sorted(f" {word[1:]}" for word in vocabulary if word[0] == "Ġ" and _is_word(word[1:]))
        self._found = {}

    def get(self, words, chat=False):
        """The same one each time. A word is a token."""
        if (words, chat) not in self._found:
            generator = random.Random(f"{words} {chat}")
            tries = (self._try(generator.choices(self._words, k=2 * words), chat) for _ in range(_TRIES))
            self._found[words, chat] = next(filter(None, tries))
        return self._found[words, chat]

    def _try(self, drawn, chat):
        words, spare = drawn[::2], drawn[1::2]
        prompt, half = "".join(words), (len(words) + 1) // 2
        text, given, steps = self._ask(prompt, chat, ANSWER_TOKENS)
        pieces = tuple(piece for piece, _ in steps)
        if len(pieces) < ANSWER_TOKENS or "".join(pieces) != text or not all(pieces) or "\ufffd" in text:
            return None
        if any(len(best) < 2 or abs(best[0] - best[1]) < MARGIN for _, best in steps):
            return None
        # A token that is lost or repeated must change the text, and so must other KV for the first words.
        if any(one == other for one, other in itertools.pairwise(pieces)):
            return None
        if text.startswith(self._ask("".join(spare[:half] + words[half:]), chat, 2)[0]):
            return None
        return Baseline(chat, prompt, given, pieces)

    def _ask(self, prompt, chat, tokens):
        """(the text, the prompt's length, each token's text with the two best logprobs of its step)."""
        body = {"model": MODEL, "max_tokens": tokens, "temperature": 0, "cache_salt": uuid.uuid4().hex}
        if chat:
            body |= {"messages": [{"role": "user", "content": prompt}], "logprobs": True, "top_logprobs": 2}
        else:
            body |= {"prompt": prompt, "logprobs": 2}
        status, answer = call(self._url + ("/v1/chat/completions" if chat else "/v1/completions"), body)
        assert status == 200, answer
        (choice,), given = answer["choices"], answer["usage"]["prompt_tokens"]
        found = choice["logprobs"]
        if chat:
            steps = [(s["token"], [top["logprob"] for top in s["top_logprobs"]]) for s in found["content"]]
            return choice["message"]["content"], given, steps
        best = (list(top.values()) for top in found["top_logprobs"])
        return choice["text"], given, list(zip(found["tokens"], best, strict=True))


def _is_word(text):
    return text.isascii() and text.isalpha()
