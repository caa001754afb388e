"""The arrivals that a run offers: made up, or a trace's, fitted to the servers."""

import itertools
import math
import random

from msgspec.structs import replace

from kvbaton.capacity.trace import Arrival, Trace


def poisson(count: int, rate: float, seed: int = 0, burstiness: float = 1.0) -> list[float]:
    """Seconds after the first, stretched so that the mean gap is exactly that of `rate`.

    Gaps have a gamma distribution of shape `burstiness`: 1 is Poisson's, less is burstier, infinity is even.
    """
    source = random.Random(seed)
    gaps = [1.0 if math.isinf(burstiness) else source.gammavariate(burstiness, 1) for _ in range(count - 1)]
    offsets = [0.0, *itertools.accumulate(gaps)]
    return [offset / (offsets[-1] or 1) * (count - 1) / rate for offset in offsets]


def synthetic(offsets: list[float], prompt_tokens: int, answer_tokens: int, prefix_tokens: int = 0) -> Trace:
    """The first `prefix_tokens` of every prompt are the same."""
    blocks = (0,) if prefix_tokens else ()
    return Trace([Arrival(at, prompt_tokens, answer_tokens, blocks) for at in offsets], prefix_tokens or 1)


def scaled(trace: Trace, *, most: int | None = None, speed_up: float = 1, shrink: float = 1) -> Trace:
    """Its first `most` requests. Shared blocks shrink with the prompts, so the share that can hit is kept."""

    def smaller(tokens: int) -> int:
        return max(1, round(tokens / shrink))

    block = smaller(trace.block_tokens)
    arrivals = []
    for each in trace.arrivals[:most]:
        own = each.prompt_tokens - len(each.blocks) * trace.block_tokens
        prompt = max(1, len(each.blocks) * block + round(own / shrink))
        arrivals.append(Arrival(each.at / speed_up, prompt, smaller(each.answer_tokens), each.blocks))
    return Trace(arrivals, block)


def fitted(trace: Trace, context: int) -> Trace:
    """A request that is too long loses its prompt's end. Its answer is cut only beyond half the context."""

    def cut(each: Arrival) -> Arrival:
        answer = min(each.answer_tokens, max(context // 2, context - each.prompt_tokens))
        prompt = min(each.prompt_tokens, context - answer)
        blocks = each.blocks[: math.ceil(prompt / trace.block_tokens)]  # the start of one is still shared
        return replace(each, prompt_tokens=prompt, answer_tokens=answer, blocks=blocks)

    return Trace([cut(each) for each in trace.arrivals], trace.block_tokens)
