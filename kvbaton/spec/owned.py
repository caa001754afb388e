"""The list of a user's vLLM flags, and the few flags in it that are refused since kvbaton sets them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from pydantic import AfterValidator, Field

from kvbaton.spec.rules import VALIDATIONS, InSchema, Rule, number_or_shaped

MAX_ARGS = 512
MAX_ARG_LENGTH = 100_000  # Linux passes no argument beyond 128 KiB

_IS_NUMBER = "type(self) in [int]"  # CEL would price `==` by the length of the text


@dataclass(frozen=True)
class Owned:
    """`names` are flags, separated by spaces. One that ends in `*` stands for all that start with it."""

    names: str
    cure: str

    @cached_property
    def _spellings(self) -> tuple[list[str], tuple[str, ...]]:
        """Whole items, and beginnings of items.

        vLLM takes `--a=b`, `--a.key`, underscores and any unambiguous prefix. They are spelled out, since
        comparisons with constants are all that CEL can afford here: see `number_or_shaped`.
        """
        whole: set[str] = set()
        stems: set[str] = set()
        for name in self.names.split():
            for form in _with_underscores(name.removesuffix("*")):
                shortest = len("--x") if form.startswith("--") else len(form)
                whole |= {form[:end] for end in range(shortest, len(form) + 1)}
                if name.endswith("*"):
                    whole.remove(form)
                    stems.add(form)
        return sorted(whole), tuple(sorted(stems | {form + mark for form in whole for mark in "=."}))

    def covers(self, arg: str) -> bool:
        whole, beginnings = self._spellings
        return arg in whole or arg.startswith(beginnings)

    @property
    def validation(self) -> dict[str, str]:
        whole, beginnings = self._spellings
        # Most items are cleared by their first letters, which spares the API server hundreds of tests.
        near = _starts_with(sorted({text[: len("--x")] for text in (*whole, *beginnings)}))
        ours = f"({near}) && (self in {whole!r} || {_starts_with(beginnings)})"
        flags = [name for name in self.names.split() if name.startswith("--") and "--no-" not in name]
        return {
            "rule": f"{_IS_NUMBER} || !({ours})",
            "message": _refusal(" or ".join(flags), self.cure),
        }


def _starts_with(beginnings: Iterable[str]) -> str:
    return " || ".join(f"self.startsWith({text!r})" for text in beginnings)


def _with_underscores(name: str) -> list[str]:
    if not name.startswith("--"):
        return [name]
    letters = ["-_" if letter == "-" else letter for letter in name.removeprefix("--")]
    return ["--" + "".join(form) for form in itertools.product(*letters)]


def _refusal(name: str, cure: str) -> str:
    return f"vLLM's {name} cannot be set here: {cure}"


OWNED = (
    Owned("--model", "set model (the MODEL argument) instead"),
    Owned("--host --port", "remove it, or outside a cluster give it to kvbaton itself, before the `--`"),
    Owned(
        "--tensor-parallel* -tp -t",
        "set prefill.tensorParallel and decode.tensorParallel (--prefill-tp, --decode-tp) instead",
    ),
    Owned(
        "--data-parallel* --no-data* -dp*",
        "set prefill.dataParallel and decode.dataParallel instead, from which kvbaton derives the rest",
    ),
    Owned(
        "--nnodes --node-rank --master* -n* -r*",
        "set prefill.nodes and decode.nodes instead, from which kvbaton derives ranks and addresses",
    ),
    Owned(
        "--pipeline* -pp",
        "set prefill.pipelineParallel and decode.pipelineParallel (--prefill-pp, --decode-pp) instead",
    ),
    Owned("--kv-transfer*", "set kvTransfer instead"),
    Owned("--kv-events*", "remove it"),
    Owned(
        "--api-key",
        "it would lock the router out, so set apiKeySecret, "
        "or give --api-key to `kvbaton serve` or `kvbaton router`",
    ),
    Owned("--uds --grpc --headless", "the router reaches its workers by plain HTTP, so remove it"),
    Owned(
        "--ssl-certfile --ssl-keyfile",
        "the router reaches its workers by plain HTTP, so end TLS in a proxy in front of the router",
    ),
    # vLLM ranks a file's settings below every flag, so our defaults would silently beat them.
    Owned("--config", "list that file's flags in engineArgs, or after the `--`"),
)


def _none_is_ours(args: tuple[str, ...]) -> tuple[str, ...]:
    if args and not args[0].startswith("-"):
        raise ValueError(f"{args[0]!r:.80} {_NO_FLAG}")
    for arg, owned in itertools.product(args, OWNED):
        if owned.covers(arg):
            raise ValueError(_refusal(arg.partition("=")[0], owned.cure))
    return args


_NO_FLAG = "follows no flag; start with a vLLM flag, such as --max-model-len"
_STARTS_WITH_A_FLAG = {
    "rule": "size(self) == 0 || (type(self[0]) in [string] && self[0].startsWith('-'))",
    "message": f"the first item {_NO_FLAG}",
}

_Arg = Annotated[
    str,
    Field(max_length=MAX_ARG_LENGTH),
    InSchema({VALIDATIONS: [owned.validation for owned in OWNED]}),
    Rule("cannot be passed to vLLM; remove it", "self != '--'", lambda arg: arg != "--"),
    number_or_shaped(
        r"-?|-?[^-\x00][^\x00]*|--[^= \x00]*(=[^\x00]*)?",
        "cannot be one item; make the flag and its value two items or join them by =, and use no NUL",
        hint="a flag and its value as two items",
    ),
]
EngineArgs = Annotated[
    tuple[_Arg, ...],
    Field(max_length=MAX_ARGS),
    InSchema({VALIDATIONS: [_STARTS_WITH_A_FLAG]}),
    AfterValidator(_none_is_ours),
]
