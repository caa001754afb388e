"""Learns what placement needs of a request's prompt, in the cheapest way that can change the choice.

Workers report digests of tokens, and only an engine can make those from text. Where none reports, or none
answers, digests of the text stand in: the index then knows only what this router has sent.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable

import msgspec

from kvbaton.protocol import prefixes
from kvbaton.protocol.prefixes import STRIDE, STRIDE_BYTES, TOKEN_BYTES, Prompt
from kvbaton.protocol.routes import PROMPT_PATH
from kvbaton.router.errors import WorkerError
from kvbaton.router.formats.body import Fields, field
from kvbaton.router.formats.legs import Request
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.upstream import Upstream

# A worker has so long to render a prompt, and a second more for each so many bytes.
PATIENCE_SECONDS = 0.5
_BYTES_A_SECOND = 500_000

# The fields that become the prompt, in the order in which templates put them.
_TEXTS = ("tools", "system", "instructions", "messages", "input", "prompt")
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_INLINE_MEDIA = re.compile(rb'"data(?::|"\s*:\s*")[^" ]{256,}')
_MEDIA_TOKENS = 512  # a guess at one picture's, which its bytes do not tell
_MAX_MEDIA = 256  # that get a stand-in, which may be eight times as long as they are
_MISJUDGED = 4  # how many times too high an estimate from bytes may be

_decode_tokens = msgspec.json.Decoder(list[int]).decode
_decode_prompt = msgspec.json.Decoder(Prompt).decode


class Prompts:
    def __init__(self, upstream: Upstream, secret: bytes) -> None:
        self._upstream, self._secret = upstream, secret
        self._turns = itertools.count()

    async def of(self, request: Request, members: Iterable[Member], *, wanted: bool = False) -> Prompt:
        """It never fails. Digests are `wanted` if they matter even where each role has a single rank."""
        fields = request.fields
        text = b"".join([fields[name] for name in _TEXTS if name in fields])
        are_ids = _TOKEN_IDS.match(text) is not None
        shown = _without_media(text)
        tokens = text.count(b",") + 1 if are_ids else len(shown) // TOKEN_BYTES
        if tokens <= STRIDE:
            return Prompt(tokens)
        has_choice, longest, reporters = _survey(members)
        # One that is sure to be refused or truncated should cost no time, and claim no more room than fits.
        if not ((has_choice or wanted) and tokens <= longest * (1 if are_ids else _MISJUDGED)):
            return Prompt(min(tokens, longest or tokens))
        tokens = min(tokens, longest)
        model = _name(fields, "model")
        named = [
            each for each in reporters if each.descriptor and each.descriptor.compatibility.model == model
        ]
        prompt = None
        # Any other name may be an adapter's or an alias, and only a worker knows which.
        if are_ids and (named or not model or not reporters) and "truncate_prompt_tokens" not in fields:
            prompt = self._of_ids(fields, text, "" if reporters else model)
        elif reporters and shown is text:
            prompt = await self._ask(named or reporters, request)
        return prompt or _of_text(shown, tokens, model, _name(fields, "cache_salt"))

    def _of_ids(self, fields: Fields, ids: bytes, adapter: str) -> Prompt | None:
        root = prefixes.root(self._secret, adapter, _name(fields, "cache_salt"))
        try:
            return prefixes.of_tokens(root, _decode_tokens(ids))
        except (ValueError, OverflowError):
            return None

    async def _ask(self, reporters: list[Member], request: Request) -> Prompt | None:
        """Prefill's servers come first, since decode's are busy with streams."""
        reporters = [each for each in reporters if each.role == "prefill"] or reporters
        url = f"{reporters[next(self._turns) % len(reporters)].listing.url}{PROMPT_PATH}?{request.path}"
        body = msgspec.json.encode(request.fields)
        try:
            answer = await self._upstream.call(
                "POST", url, body, PATIENCE_SECONDS + len(body) / _BYTES_A_SECOND
            )
            return _decode_prompt(answer.body) if answer.status == 200 else None
        except (WorkerError, ValueError):
            return None


def _survey(members: Iterable[Member]) -> tuple[bool, int, list[Member]]:
    """Whether a role has several ranks, the longest prompt that any may cache, and those fit to render it."""
    ranks, longest, reporters = {"prefill": 0, "decode": 0}, 0, []
    for member in members:
        if (about := member.descriptor) and member.state == "ready":
            ranks[about.role] += len(about.endpoints)
            if about.max_model_len > longest and about.prefixes != "none":
                longest = about.max_model_len
            if about.prefixes == "reported" and not member.doubted:
                reporters.append(member)
    return max(ranks.values()) > 1, longest, reporters


def _of_text(text: bytes, tokens: int, model: str, salt: str) -> Prompt:
    """These digests never leave the process, so Python's own keyed hash will do. It is the quickest."""
    digests, last = [], hash((model, salt))
    for stop in range(STRIDE_BYTES, len(text) + 1, STRIDE_BYTES):
        digests.append(last := hash((last, text[stop - STRIDE_BYTES : stop])))
    return Prompt(tokens, digests, max(1, STRIDE_BYTES * tokens // len(text)), is_text=True)


def _without_media(text: bytes) -> bytes:
    """With a digest, about as long as its tokens, for each inline picture or sound. Else the same object."""

    def stand_in(found: re.Match[bytes]) -> bytes:
        return hashlib.sha256(found[0]).digest().ljust(_MEDIA_TOKENS * TOKEN_BYTES)

    shown, count = _INLINE_MEDIA.subn(stand_in, text, _MAX_MEDIA)
    return shown if count else text


def _name(fields: Fields, name: str) -> str:
    value = field(fields, name)
    return value if isinstance(value, str) else ""
