"""What the user's flags ask of vLLM's speculative decoding, and where a draft's own weights are."""

import json
from collections.abc import Sequence
from typing import Any

from kvbaton.spec.flags import flag_value
from kvbaton.spec.merge import merge_json_flags

FLAG = "--speculative-config"

_MODEL_FLAG = "--spec-model"
_SHORTHANDS = {"--spec-method": "method", _MODEL_FLAG: "model", "--spec-tokens": "num_speculative_tokens"}
_WEIGHTLESS = ("custom_class", "extract_hidden_states", "ngram", "ngram_gpu", "suffix", "[ngram]")


def speculation(args: Sequence[str]) -> dict[str, Any]:
    """The settings that vLLM will take. Empty with none, and with a value that vLLM will refuse."""
    try:
        # Merging gathers the short form and the dotted keys into one value.
        config = json.loads(flag_value(merge_json_flags((FLAG, "{}", *args)), FLAG) or "")
    except (ValueError, RecursionError):
        config = None
    apart = {key: value for flag, key in _SHORTHANDS.items() if (value := flag_value(args, flag))}
    return (config if isinstance(config, dict) else {}) | apart


def has_draft(args: Sequence[str]) -> bool:
    """Whether they name a method that runs on weights. Given none, vLLM guesses it from the draft's name."""
    return speculation(args).get("method") not in (None, *_WEIGHTLESS)


def with_draft_in(folder: str, args: Sequence[str]) -> tuple[str, ...]:
    """Flags without a draft stay as they are."""
    if not has_draft(args):
        return tuple(args)
    if flag_value(args, _MODEL_FLAG):  # vLLM refuses a model that is named both ways
        return *args, _MODEL_FLAG, folder
    return merge_json_flags((*args, FLAG, json.dumps({"model": folder})))
