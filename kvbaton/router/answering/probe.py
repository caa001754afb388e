"""The probe: one real hand-over through a named pair, judged by what decode makes of the cache."""

import asyncio
import math
import random
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import fmean

import msgspec
from msgspec.structs import replace

from kvbaton.protocol.descriptor import difference
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Receipt
from kvbaton.router.answering.faults import AttemptError, LegRefusedError, described
from kvbaton.router.answering.handover import Handover, Handovers
from kvbaton.router.errors import WorkerError
from kvbaton.router.formats import body, legs, rewrite
from kvbaton.router.policy.placement import Pair
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.upstream import Answer

PROMPT_TOKENS = 330  # two whole codec groups and part of a third
TOP_LOGPROBS = 20  # the most that vLLM gives by default

# The gap for this prompt, measured with `transformers`. "Rounded" is an int8 cache with bf16 on one side or
# both; "swapped" is two KV heads exchanged in every layer. Each tiny row covers 16 random Llamas.
#
#                                  int8 alone   rounded   swapped
#   SmolLM2-135M-Instruct             0.003      <= 0.07     1.6
#   SmolLM2-360M-Instruct             0.007      <= 0.15     1.8
#   tiny, initializer_range 0.02   <= 0.001      <= 0.01   >= 0.60
#   tiny, initializer_range 0.1    <= 0.005      <= 0.02   >= 0.82
#   tiny, initializer_range 0.2    <= 0.03       <= 0.12   >= 1.0
PASS_MARK = 0.4

# A first hand-over may wait for kernels to compile.
_DEADLINE_SECONDS = 180


def prompt(vocab_size: int, max_model_len: int) -> list[int]:
    """Three tokens in random order. A more varied prompt amplifies rounding, but not a wrong cache."""
    generator = random.Random(0)
    alphabet = [generator.randrange(vocab_size) for _ in range(3)]
    return generator.choices(alphabet, k=min(PROMPT_TOKENS, max_model_len - 1))


def logprob_gap(prefill: Mapping[str, float], decode: Mapping[str, float]) -> float:
    """The mean distance between two top lists, over the likeliest quarter of prefill's.

    A wrong cache can give a list of other tokens with much the same values, so a token that has left
    decode's list altogether counts for 1 at least. Rounding does not move a token that far down.
    """
    likeliest = sorted(prefill, key=prefill.__getitem__, reverse=True)[: max(1, len(prefill) // 4)]
    floor = min(decode.values())
    return fmean(
        abs(prefill[token] - decode[token]) if token in decode else max(1.0, prefill[token] - floor)
        for token in likeliest
    )


async def probe(handovers: Handovers, prefill: Member, decode: Member) -> ProbeResult:
    """Never retried and never run whole: either would hide a broken hand-over behind a right answer."""
    result = ProbeResult(prefill.id, decode.id, "fail", None, "unknown", handovers.codec, tokens=0)
    # Asked afresh, so that a worker which has only just started is probed as it now is.
    await asyncio.gather(handovers.fleet.refresh(prefill), handovers.fleet.refresh(decode))
    for member in (prefill, decode):
        if handovers.fleet.members.get(member.id) is not member:
            return replace(result, reason=f"{member.id} has left the fleet")
        if member.health != "ready":
            return replace(result, reason=f"{member.id} {member.problem}")
    # An engine's last rank is on the node farthest from its API, so it has the most that can be wrong.
    source, target = prefill.ranks()[-1], decode.ranks()[-1]
    ours, theirs = source.descriptor, target.descriptor
    upstream = theirs.compatibility.is_upstream
    result = replace(result, transport=theirs.transport, codec="none" if upstream else result.codec)
    if differs := difference(ours.compatibility, theirs.compatibility):
        return replace(result, reason=differs)

    tokens = prompt(theirs.vocab_size, min(ours.max_model_len, theirs.max_model_len))
    result = replace(result, tokens=len(tokens))
    request = one_token(tokens, min(TOP_LOGPROBS, ours.max_logprobs, theirs.max_logprobs, theirs.vocab_size))
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            with ExitStack() as scope:
                done = await handovers.attempt(Pair(source, target), request, scope, probing=True)
                own = done.prefill.answer
                if ours.cuts_prompt:
                    own = await handovers.upstream.generate(source, request, legs.whole(request), scope)
    except (AttemptError, LegRefusedError, WorkerError) as error:
        return replace(result, reason=str(error))
    except TimeoutError:
        return replace(result, reason=f"the hand-over did not end within {_DEADLINE_SECONDS} s")
    result = replace(result, logprob_gap=_logprob_gap(own, done.decode))
    if upstream:
        result = _with_usage(result, done)
    else:
        result = _with_receipt(result, await handovers.upstream.receipt(target, done.transfer_id))
    return result if result.reason else _judged(result)


async def alone(handovers: Handovers, member: Member) -> str | None:
    """What is wrong with one token from a worker by itself, which must be able to run a request whole."""
    if member.health != "ready":
        return member.problem
    worker = member.ranks()[-1]
    request = one_token(prompt(worker.descriptor.vocab_size, worker.descriptor.max_model_len))
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            with ExitStack() as scope:
                answer = await handovers.upstream.generate(worker, request, legs.whole(request), scope)
    except WorkerError as error:
        return str(error)
    except TimeoutError:
        return f"it made no token within {_DEADLINE_SECONDS} s"
    return None if answer.code == 200 else described(worker, answer)


def one_token(tokens: list[int], logprobs: int = 0) -> legs.Request:
    fields = {
        "prompt": tokens,
        "max_tokens": 1,
        "temperature": 0,
        # Not `logprob_token_ids`, with which vLLM spoils the logprobs of every other request in the step.
        "logprobs": logprobs,
        "return_tokens_as_token_ids": True,  # needs no tokenizer, and no two tokens share a name
        "cache_salt": secrets.token_hex(16),  # or decode would have the prompt from the last probe
    }
    encoded = {name: body.raw(value) for name, value in fields.items()}
    return legs.Request(legs.COMPLETIONS_PATH, encoded, {"content-type": "application/json"})


def _logprob_gap(*answers: Answer | None) -> float | None:
    try:
        prefill, decode = (
            msgspec.json.decode(answer.body)["choices"][0]["logprobs"]["top_logprobs"][0]
            for answer in answers
            if answer
        )
        return logprob_gap(prefill, decode)
    except (ValueError, LookupError, TypeError):
        return None


def _with_usage(result: ProbeResult, done: Handover) -> ProbeResult:
    """Decode counts received tokens as cached, and under a fresh salt it can have no others."""
    received = (rewrite.details_of(done.decode.body) or {}).get("cached_tokens") or 0
    if received < result.tokens - 1:
        found = f"{result.decode} reports {received} of the {result.tokens} tokens as received"
        return replace(
            result, reason=f"{found}: it computed the rest, or lacks --enable-prompt-tokens-details"
        )
    return result


def _with_receipt(result: ProbeResult, receipt: Receipt | None) -> ProbeResult:
    if receipt is None:
        return replace(result, reason=f"{result.decode} answered, but has no receipt for the hand-over")
    energy = receipt.signal_energy
    result = replace(
        result,
        wire_bytes=receipt.wire_bytes,
        raw_bytes=receipt.raw_bytes,
        bytes_per_second=receipt.wire_bytes / receipt.wire_seconds if receipt.wire_seconds else None,
        codec_error=math.sqrt(receipt.error_energy / energy) if energy else 0.0,
    )
    if receipt.failure:
        return replace(result, reason=receipt.failure)
    if not receipt.wire_bytes:
        return replace(result, reason=f"no bytes moved, so {result.decode} computed the prompt itself")
    return result


def _judged(result: ProbeResult) -> ProbeResult:
    if (gap := result.logprob_gap) is None:
        return replace(result, reason="an engine did not return the logprobs that were asked for")
    if gap > PASS_MARK:
        found = f"decode's logprobs are {gap:.2f} from prefill's, above the pass mark of {PASS_MARK}"
        return replace(result, reason=f"{found}: the cache did not arrive as it was made")
    return replace(result, verdict="pass")
