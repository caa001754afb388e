"""A deployment's measured speeds, and their file. People keep these files, so version 1 is read for ever."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvbaton.capacity.costs import Costs
from kvbaton.capacity.engine import Profile
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role

FORMAT, VERSION = "kvbaton-speeds", 1
_MAX_BYTES = 2**16

_Seconds = Annotated[float, Meta(ge=0, le=3600)]
_Size = Annotated[int, Meta(ge=1, le=1024)]
_Count = Annotated[int, Meta(ge=1, le=10**12)]


class _Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Prices(_Stored, frozen=True):
    """`Costs`, under names that a change to those cannot touch."""

    request: _Seconds
    step: _Seconds
    token: _Seconds
    pair: _Seconds
    sequence: _Seconds
    context: _Seconds
    handover: _Seconds
    travel: _Seconds


class RoleSpeeds(_Stored, frozen=True):
    tensor_parallel: _Size
    pipeline_parallel: _Size
    data_parallel: _Size
    seats: _Count  # of one data-parallel rank, as are all that follow
    cache_tokens: _Count
    step_tokens: _Count
    longest_prompt: Annotated[int, Meta(ge=0)]  # that it was timed with; 0 if it cannot compute one
    largest_batch: Annotated[int, Meta(ge=0)]  # of answers, likewise
    seconds: Prices

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.tensor_parallel, self.pipeline_parallel, self.data_parallel

    @property
    def profile(self) -> Profile:
        costs = Costs(**msgspec.structs.asdict(self.seconds))
        return Profile(costs, self.cache_tokens, self.step_tokens, min(self.seats, self.step_tokens))


class Speeds(_Stored, frozen=True):
    model: str
    accelerator: Literal["ascend", "cuda", "cpu"] | None
    max_model_len: _Count
    fit_error: Annotated[float, Meta(ge=0, le=1000)]  # of the prices, on the run that they suit least
    prefill: RoleSpeeds | None  # None for a deployment that does not split
    decode: RoleSpeeds

    def __post_init__(self) -> None:
        computes = self.prefill or self.decode
        if not (computes.longest_prompt and computes.seconds.step + computes.seconds.token):
            raise ValueError("no role has a speed for prompts")
        if not self.decode.seconds.step + self.decode.seconds.sequence:
            raise ValueError("decode has no speed for answers")

    @property
    def roles(self) -> dict[Role, RoleSpeeds]:
        return {"prefill": self.prefill, "decode": self.decode} if self.prefill else {"decode": self.decode}

    @property
    def whole(self) -> RoleSpeeds | None:
        """A decode engine that also computes prompts. If it could not, prefill's may stand for its own."""
        prefill, decode = self.prefill, self.decode
        if decode.longest_prompt:
            return decode
        if prefill is None or prefill.sizes != decode.sizes:
            return None
        replace, theirs = msgspec.structs.replace, prefill.seconds
        seconds = replace(decode.seconds, token=theirs.token, pair=theirs.pair)
        return replace(decode, seconds=seconds, longest_prompt=prefill.longest_prompt)


def stored(speeds: Speeds) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(speeds)}


def check_writable(path: Path) -> None:
    """Only speeds are ever written over."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise KvbatonError(f"cannot write {path}: give --save a file that may be written")
    if path.is_file() and path.stat().st_size:
        try:
            read(path)
        except KvbatonError:
            raise KvbatonError(f"{path} exists and holds no speeds: give --save another file") from None


def write(path: Path, speeds: Speeds) -> None:
    try:
        path.write_text(json.dumps(stored(speeds), indent=2) + "\n")
    except OSError as error:
        raise KvbatonError(f"cannot write {path} ({error.strerror}): give --save another file") from None


def read(path: Path) -> Speeds:
    cure = "make one with `kvbaton plan --measure URL --save FILE`"
    try:
        with path.open("rb") as stream:
            fields = json.loads(stream.read(_MAX_BYTES), object_pairs_hook=_once_each)
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise ValueError(f'it has no "format": "{FORMAT}"')
        if (version := fields.pop("version", None)) not in (VERSION, str(VERSION)):
            raise KvbatonError(
                f"{path} has speeds of version {str(version)[:20]}, and this kvbaton reads version "
                f"{VERSION}: upgrade it, or {cure}"
            )
        return msgspec.convert(fields, Speeds, strict=False)
    except OSError as error:
        raise KvbatonError(f"cannot read {path} ({error.strerror}): {cure}") from None
    except (ValueError, RecursionError) as error:
        raise KvbatonError(f"{path} is not a file of speeds ({error}): {cure}") from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"it has {twice[0]!r} twice")
    return dict(pairs)
