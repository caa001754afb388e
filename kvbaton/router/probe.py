"""The probe: one real hand-over through a named pair, judged by what decode makes of the cache."""

import asyncio
import math
import random
import secrets
from contextlib import ExitStack
from statistics import fmean

import msgspec
from msgspec.structs import replace

from kvbaton.protocol.descriptor import difference
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Receipt
from kvbaton.router import body, legs
from kvbaton.router.fleet import Member
from kvbaton.router.handover import Handover, HandoverError, Handovers, LegRefusedError
from kvbaton.router.placement import Pair

PROMPT_TOKENS = 330  # two whole codec groups and part of a third
WATCHED_TOKENS = 64

# The gap for this prompt, measured with `transformers`. "Rounded" is an int8 cache with bf16 on one side or
# both; "swapped" is two KV heads exchanged in every layer. Each tiny row covers 16 random Llamas.
#
#                                  int8 alone   rounded   swapped
#   SmolLM2-135M-Instruct             0.007      <= 0.11     2.9
#   SmolLM2-360M-Instruct             0.009      <= 0.07     3.1
#   tiny, initializer_range 0.1    <= 0.02       <= 0.04   >= 0.57
#   tiny, initializer_range 0.15   <= 0.05       <= 0.08   >= 0.92
#   tiny, initializer_range 0.2    <= 0.07       <= 0.15   >= 1.18
PASS_MARK = 0.4

# A first hand-over may wait for kernels to compile.
_DEADLINE_SECONDS = 180


def prompt(vocab_size: int, max_model_len: int) -> list[int]:
    """Three tokens in random order. A more varied prompt amplifies rounding, but not a wrong cache."""
    generator = random.Random(0)
    alphabet = [generator.randrange(vocab_size) for _ in range(3)]
    return generator.choices(alphabet, k=min(PROMPT_TOKENS, max_model_len - 1))


def watched(vocab_size: int) -> list[int]:
    """The tokens whose logprobs both engines report.

    Their top lists would not do: a wrong cache gives a list of other tokens, with much the same values.
    """
    return random.Random(1).sample(range(vocab_size), min(WATCHED_TOKENS, vocab_size))


async def probe(handovers: Handovers, prefill: Member, decode: Member) -> ProbeResult:
    """Never retried and never run whole: either would hide a broken hand-over behind a right answer."""
    result = ProbeResult(prefill.id, decode.id, "fail", None, "unknown", handovers.codec, tokens=0)
    # Asked afresh, so that a worker which has only just started is probed as it now is.
    await asyncio.gather(handovers.fleet.refresh(prefill), handovers.fleet.refresh(decode))
    source, target = prefill.worker(), decode.worker()
    if source is None or target is None:
        absent = prefill if source is None else decode
        return replace(result, reason=f"{absent.id} {absent.problem}")
    ours, theirs = source.descriptor, target.descriptor
    result = replace(result, transport=theirs.transport)
    if differs := difference(ours.compatibility, theirs.compatibility):
        return replace(result, reason=differs)

    tokens = prompt(theirs.vocab_size, min(ours.max_model_len, theirs.max_model_len))
    result = replace(result, tokens=len(tokens))
    compared = watched(theirs.vocab_size)
    request = _request(tokens, compared)
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            with ExitStack() as scope:
                done = await handovers.attempt(Pair(source, target), request, scope, measure=True)
    except (HandoverError, LegRefusedError) as error:
        return replace(result, reason=str(error))
    except TimeoutError:
        return replace(result, reason=f"the hand-over did not end within {_DEADLINE_SECONDS} s")
    receipt = await handovers.upstream.receipt(target, done.transfer_id)
    return _judged(result, receipt, _logprob_gap(done, compared))


def _request(tokens: list[int], compared: list[int]) -> legs.Request:
    fields = {
        "prompt": tokens,
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": 0,
        "logprob_token_ids": compared,
        "return_tokens_as_token_ids": True,  # needs no tokenizer, and no two tokens share a name
        "cache_salt": secrets.token_hex(16),  # or decode would have the prompt from the last probe
    }
    encoded = {name: body.raw(value) for name, value in fields.items()}
    return legs.Request(legs.COMPLETIONS_PATH, encoded, {"content-type": "application/json"})


def _logprob_gap(done: Handover, compared: list[int]) -> float | None:
    """The mean distance between prefill's own next-token logprobs and decode's."""
    try:
        prefill, decode = (
            msgspec.json.decode(answer.body)["choices"][0]["logprobs"]["top_logprobs"][0]
            for answer in (done.prefill, done.decode)
        )
        return fmean(abs(prefill[f"token_id:{token}"] - decode[f"token_id:{token}"]) for token in compared)
    except (ValueError, LookupError, TypeError):
        return None


def _judged(result: ProbeResult, receipt: Receipt | None, gap: float | None) -> ProbeResult:
    if receipt is None:
        return replace(result, reason=f"{result.decode} answered, but has no receipt for the hand-over")
    energy = receipt.signal_energy
    result = replace(
        result,
        wire_bytes=receipt.wire_bytes,
        raw_bytes=receipt.raw_bytes,
        bytes_per_second=receipt.wire_bytes / receipt.wire_seconds if receipt.wire_seconds else None,
        codec_error=math.sqrt(receipt.error_energy / energy) if energy else 0.0,
        logprob_gap=gap,
    )
    if receipt.failure:
        return replace(result, reason=receipt.failure)
    if not receipt.wire_bytes:
        return replace(result, reason=f"no bytes moved, so {result.decode} computed the prompt itself")
    if gap is None:
        return replace(result, reason="an engine did not return the logprobs that were asked for")
    if gap > PASS_MARK:
        found = f"decode's logprobs are {gap:.2f} from prefill's, above the pass mark of {PASS_MARK}"
        return replace(result, reason=f"{found}: the cache did not arrive as it was made")
    return replace(result, verdict="pass")
