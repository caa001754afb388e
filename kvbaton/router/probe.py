"""The probe: one real hand-over through a named pair, judged by what decode makes of the cache."""

import asyncio
import math
import random
import secrets
from collections.abc import Mapping
from contextlib import ExitStack

import msgspec
from msgspec.structs import replace

from kvbaton.protocol.descriptor import difference
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Receipt
from kvbaton.router import body, legs
from kvbaton.router.fleet import Member
from kvbaton.router.handover import HandoverError, Handovers, LegRefusedError
from kvbaton.router.placement import Pair

PROMPT_TOKENS = 330
TOP_LOGPROBS = 20
PASS_MARK = 0.3

# A first hand-over may wait for kernels to compile.
_DEADLINE_SECONDS = 180


def prompt(vocab_size: int, max_model_len: int) -> list[int]:
    generator = random.Random(0)
    return [generator.randrange(vocab_size) for _ in range(min(PROMPT_TOKENS, max_model_len - 1))]


def logprob_gap(prefill: Mapping[str, float], decode: Mapping[str, float]) -> float:
    """The mean difference over the tokens in either top list.

    A token that one list lacks is taken at that list's lowest value, the nearest that it could have been.
    """
    floors = min(prefill.values()), min(decode.values())
    gaps = [
        abs(
            prefill.get(token, min(floors[0], decode.get(token, 0)))
            - decode.get(token, min(floors[1], prefill.get(token, 0)))
        )
        for token in prefill.keys() | decode.keys()
    ]
    return sum(gaps) / len(gaps)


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
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            with ExitStack() as scope:
                done = await handovers.attempt(Pair(source, target), _request(tokens), scope, measure=True)
    except (HandoverError, LegRefusedError) as error:
        return replace(result, reason=str(error))
    except TimeoutError:
        return replace(result, reason=f"the hand-over did not end within {_DEADLINE_SECONDS} s")
    receipt = await handovers.upstream.receipt(target, done.transfer_id)
    return _judged(result, receipt, _top_logprobs(done.prefill.body), _top_logprobs(done.decode.body))


def _request(tokens: list[int]) -> legs.Request:
    fields = {
        "prompt": tokens,
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": TOP_LOGPROBS,
        "return_tokens_as_token_ids": True,  # needs no tokenizer, and no two tokens share a name
        "cache_salt": secrets.token_hex(16),  # or decode would have the prompt from the last probe
    }
    encoded = {name: body.raw(value) for name, value in fields.items()}
    return legs.Request(legs.COMPLETIONS_PATH, encoded, {"content-type": "application/json"})


def _top_logprobs(completion: bytes) -> dict[str, float]:
    try:
        top = msgspec.json.decode(completion)["choices"][0]["logprobs"]["top_logprobs"][0]
        return msgspec.convert(top, dict[str, float])
    except (ValueError, LookupError, TypeError):
        return {}


def _judged(
    result: ProbeResult, receipt: Receipt | None, prefill: Mapping[str, float], decode: Mapping[str, float]
) -> ProbeResult:
    if receipt is None:
        return replace(result, reason=f"{result.decode} answered, but has no receipt for the hand-over")
    energy = receipt.signal_energy
    result = replace(
        result,
        wire_bytes=receipt.wire_bytes,
        raw_bytes=receipt.raw_bytes,
        bytes_per_second=receipt.wire_bytes / receipt.wire_seconds if receipt.wire_seconds else None,
        codec_error=math.sqrt(receipt.error_energy / energy) if energy else 0.0,
        logprob_gap=logprob_gap(prefill, decode) if prefill and decode else None,
    )
    if receipt.failure:
        return replace(result, reason=receipt.failure)
    if not receipt.wire_bytes:
        return replace(result, reason=f"no bytes moved, so {result.decode} computed the prompt itself")
    if result.logprob_gap is None:
        return replace(result, reason="an engine returned no logprobs")
    if result.logprob_gap > PASS_MARK:
        gap = f"{result.logprob_gap:.2f} from prefill's, above the pass mark of {PASS_MARK}"
        return replace(result, reason=f"decode's logprobs are {gap}: the cache did not arrive as it was made")
    return replace(result, verdict="pass")
