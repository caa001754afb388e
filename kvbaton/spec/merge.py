"""Merging the JSON values of a vLLM flag that is given more than once.

vLLM keeps the last whole value, and drops even that one if the flag also has dotted keys.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

_SHORT = {
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-sc": "--speculative-config",
}
# Its value is a list, and each object in that is an adapter of its own.
_ADAPTERS = "--lora-modules"

_FLAG = re.compile(r"--?[A-Za-z][-\w]*(\.[^=]*)?(=.*)?", re.DOTALL)
_SIZE = r"(?P<digits>\d+(?:\.\d+)?(?=[kmgt])|\d+)(?P<unit>[kmgtKMGT])"
_TEXT_OR_SIZE = re.compile(rf'"(?:[^"\\]|\\.)*"|\b{_SIZE}\b')


@dataclass(frozen=True)
class _Mention:
    items: range  # where it stands in the list
    flag: str  # in its long form, perhaps abbreviated
    keys: tuple[str, ...]  # those after the dots
    value: str

    @property
    def is_json(self) -> bool:
        return bool(self.keys) or self.value.lstrip().startswith("{")


def merge_json_flags(args: Sequence[str]) -> tuple[str, ...]:
    """Objects merge key by key, and any other value replaces the one before. `--flag.key+` adds to a list.

    The merged value stands where its flag last stood. All else stays as typed.
    """
    mentions = list(_mentions(args))
    flags = {mention.flag for mention in mentions if mention.is_json}
    by_flag: dict[str, list[_Mention]] = {}
    for mention in mentions:
        if mention.flag in flags:
            by_flag.setdefault(_longest(mention.flag, flags), []).append(mention)

    items = [[arg] for arg in args]
    for flag, repeats in by_flag.items():
        if len(repeats) == 1 or _ADAPTERS.startswith(flag):
            continue
        try:
            value = _merged(repeats)
        except (ValueError, RecursionError):
            continue  # vLLM will say what is wrong with it, in the user's own words
        for mention in repeats:
            for index in mention.items:
                items[index] = []
        items[repeats[-1].items.start] = [f"{flag}={value}"] if value.startswith("-") else [flag, value]
    return tuple(arg for item in items for arg in item)


def _mentions(args: Sequence[str]) -> Iterator[_Mention]:
    """Every flag that has a value."""
    index = 0
    while index < len(args):
        start, arg = index, args[index]
        index += 1
        if not _FLAG.fullmatch(arg):
            continue
        name, joined, value = arg.partition("=")
        flag, *keys = name.split(".")
        if not joined:
            # After a dotted key, vLLM takes the next item whatever it looks like.
            if index == len(args) or (not keys and args[index].startswith("-")):
                continue
            value, index = args[index], index + 1
        yield _Mention(range(start, index), _SHORT.get(flag, flag.replace("_", "-")), tuple(keys), value)


def _longest(flag: str, flags: set[str]) -> str:
    """The fullest spelling in use of a flag that may be abbreviated."""
    fuller = [other for other in flags if other.startswith(flag)]
    longest = max(fuller, key=len)
    return longest if all(map(longest.startswith, fuller)) else flag


def _merged(mentions: list[_Mention]) -> str:
    merged: dict[str, Any] = {}
    for mention in mentions:
        if mention.keys:
            merged = _laid_over(merged, _nested(mention, merged))
        elif mention.is_json:
            merged = _laid_over(merged, json.loads(_TEXT_OR_SIZE.sub(_spelled_out, mention.value)))
        else:
            merged = {}  # such as None, by which a role switches a shared setting off
    return json.dumps(merged) if mentions[-1].is_json else mentions[-1].value


def _nested(mention: _Mention, so_far: Any) -> Any:
    keys = [*mention.keys[:-1], mention.keys[-1].removesuffix("+")]
    if mention.keys[-1].endswith("+"):
        for key in keys:
            so_far = so_far.get(key) if isinstance(so_far, dict) else None
        value = [*(so_far if isinstance(so_far, list) else ()), *mention.value.split(",")]
    else:
        value = _dotted_value(mention.value)
    for key in reversed(keys):
        value = {key: value}  # type: ignore[assignment]
    return value


def _dotted_value(text: str) -> Any:
    size = re.fullmatch(_SIZE, text.strip())
    for read in (json.loads, int):
        try:
            return read(_spelled_out(size) if size else text)
        except ValueError:
            continue
    return text


def _spelled_out(match: re.Match[str]) -> str:
    """vLLM reads 2k as 2,000 and 2K as 2,048."""
    digits, unit = match["digits"], match["unit"]
    if not unit:
        return match[0]
    power = "kmgt".index(unit.lower()) + 1
    return str(int(float(digits) * 1000**power) if unit.islower() else int(digits) * 1024**power)


def _laid_over(under: Any, over: Any) -> Any:
    if not isinstance(under, dict) or not isinstance(over, dict):
        return over
    return under | {key: _laid_over(under.get(key), value) for key, value in over.items()}
