"""The probe: one real hand-over through a named pair, judged by what decode makes of the cache."""

import asyncio
import dataclasses
import math
import random
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from statistics import fmean

import msgspec
from msgspec.structs import replace

from kvbaton.protocol.descriptor import difference
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.transfer import Codec, Receipt
from kvbaton.router.answering import timing
from kvbaton.router.answering.faults import AttemptError, LegRefusedError, described
from kvbaton.router.answering.handover import Handover, Handovers
from kvbaton.router.errors import WorkerError
from kvbaton.router.formats import body, legs, rewrite
from kvbaton.router.policy.placement import Pair, Worker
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


def prompt(vocab_size: int, max_model_len: int, tokens: int = PROMPT_TOKENS) -> list[int]:
    """Three tokens in random order. A more varied prompt amplifies rounding, but not a wrong cache."""
    generator = random.Random(0)
    alphabet = [generator.randrange(vocab_size) for _ in range(3)]
    return generator.choices(alphabet, k=min(tokens, max_model_len - 1))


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


async def probe(handovers: Handovers, prefill: Member, decode: Member, *, timed: bool = False) -> ProbeResult:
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
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            result = await _checked(handovers, Pair(source, target), tokens, result)
            if timed and not upstream and not result.reason:
                result = await _timed(handovers, Pair(source, target), result)
    except (AttemptError, LegRefusedError, WorkerError) as error:
        reason = str(error)
        if ours.transport != theirs.transport and not upstream:  # Mooncake installs only one
            reason += f"; prefill's transport is {ours.transport} and decode's is {theirs.transport}"
        return replace(result, reason=reason)
    except TimeoutError:
        return replace(result, reason=f"the hand-over did not end within {_DEADLINE_SECONDS} s")
    return result if result.reason else replace(result, verdict="pass")


async def _checked(handovers: Handovers, pair: Pair, tokens: list[int], result: ProbeResult) -> ProbeResult:
    ours, theirs = pair.prefill.descriptor, pair.decode.descriptor
    logprobs = min(TOP_LOGPROBS, ours.max_logprobs, theirs.max_logprobs, theirs.vocab_size)
    request = one_token(tokens, logprobs)
    with ExitStack() as scope:
        done = await handovers.attempt(pair, request, scope, probing=True)
    own = await _whole(handovers, pair.prefill, request) if ours.cuts_prompt else done.prefill.answer
    result = replace(result, logprob_gap=(gap := _logprob_gap(own, done.decode)))
    if theirs.compatibility.is_upstream:
        result = _with_usage(result, done)
    else:
        result = _with_receipt(result, await handovers.upstream.receipt(pair.decode, done.transfer_id))
    if result.reason:
        return result
    if gap is None:
        return replace(result, reason="an engine did not return the logprobs that were asked for")
    if gap <= PASS_MARK:
        return result
    # The weights' digest is of samples, and taken at start. Decode by itself tells the two causes apart.
    apart = None
    if theirs.runs_whole:
        with suppress(WorkerError):
            apart = _logprob_gap(own, await _whole(handovers, pair.decode, one_token(tokens, logprobs)))
    found = f"decode's logprobs are {gap:.2f} from prefill's, above the pass mark of {PASS_MARK}"
    return replace(result, reason=f"{found}: {_cause(apart, theirs.dtype)}")


def _cause(apart: float | None, dtype: str) -> str:
    """`apart` is the gap when decode computes the prompt itself, and `dtype` is that of its cache."""
    spoilt = "the cache did not arrive as it was made"
    if apart is None:
        return f"{spoilt}, or the two hold different weights"
    if apart <= PASS_MARK:
        return spoilt
    scales = ", or decode's cache has wrong scales" if dtype == "int8" else ""
    return f"they are {apart:.2f} apart with no hand-over too, so the two hold different weights{scales}"


async def _timed(handovers: Handovers, pair: Pair, result: ProbeResult) -> ProbeResult:
    in_turn, about = dataclasses.replace(handovers, overlaps=False), pair.decode.descriptor
    # The most bytes for prefill's work, unless the link has shown itself so slow that fewer will do.
    slow = (result.wire_bytes or 0) > (result.bytes_per_second or 0)
    codec: Codec = handovers.codec if slow or about.dtype == "int8" else "none"

    async def take(tokens: int) -> timing.Sample:
        request = one_token(prompt(about.vocab_size, about.max_model_len, tokens))
        with ExitStack() as scope:
            done = await in_turn.attempt(pair, request, scope, codec)
        await done.prefill.reply()
        receipt = await handovers.upstream.receipt(pair.decode, done.transfer_id)
        if not (receipt and receipt.wire_bytes and receipt.wire_seconds):
            raise WorkerError(f"{result.decode} has no receipt for a hand-over of {tokens} tokens")
        return timing.Sample(tokens, done.prefill.seconds, receipt)

    samples = await timing.take_samples(
        take, result.tokens, timing.most_tokens(pair.prefill.descriptor, about)
    )
    return timing.with_timing(result, samples, about)


async def probe_alone(handovers: Handovers, decode: Member) -> ProbeResult:
    """For a router that never splits, where there is no hand-over to check."""
    await handovers.fleet.refresh(decode)
    fault = await alone(handovers, decode)
    tokens = min(PROMPT_TOKENS, decode.descriptor.max_model_len - 1) if decode.descriptor else 0
    return ProbeResult("", decode.id, "fail" if fault else "pass", fault, "none", "none", tokens)


async def alone(handovers: Handovers, member: Member) -> str | None:
    """What is wrong with one token from a worker by itself, which must be able to run a request whole."""
    if member.health != "ready":
        return member.problem
    worker = member.ranks()[-1]
    request = one_token(prompt(worker.descriptor.vocab_size, worker.descriptor.max_model_len))
    try:
        async with asyncio.timeout(_DEADLINE_SECONDS):
            answer = await _whole(handovers, worker, request)
    except WorkerError as error:
        return str(error)
    except TimeoutError:
        return f"it made no token within {_DEADLINE_SECONDS} s"
    return None if answer.code == 200 else described(worker, answer)


async def _whole(handovers: Handovers, worker: Worker, request: legs.Request) -> Answer:
    with ExitStack() as scope:
        return await handovers.upstream.generate(worker, request, legs.whole(request), scope)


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
