"""vLLM's context parallelism, which stays a pair of flags, since only the engine's own connector has it."""

from collections.abc import Sequence

# Every spelling starts with one of these, and no other flag of vLLM's does.
_PREFILL = ("--prefill-c", "--prefill_c", "-pc")
_BOTH = (*_PREFILL, "--dec", "-dcp")


def is_asked_for(args: Sequence[str]) -> bool:
    return any(arg.startswith(_BOTH) for arg in args)


def cel_is_asked_for(args: str) -> str:
    """`is_asked_for` of the optional list at the path `args`, by the comparisons that CEL can afford."""
    tests = " || ".join(f"arg.startsWith({stem!r})" for stem in _BOTH)
    return f"has({args}) && {args}.exists(arg, type(arg) in [string] && ({tests}))"


def prefill_context_size(args: Sequence[str]) -> int:
    """It multiplies an engine's ranks, while decode context parallelism reuses the tensor-parallel ones."""
    size = "1"
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        if arg.startswith(_PREFILL):
            size = arg.partition("=")[2] if "=" in arg else following
    try:
        return max(1, int(size))
    except ValueError:
        return 1  # vLLM will say what is wrong with it
