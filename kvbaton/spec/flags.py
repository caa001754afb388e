"""Reading users' vLLM flags as vLLM will."""

from collections.abc import Sequence


def _spells(arg: str, flag: str) -> bool:
    """vLLM takes `--a=b`, `--a.key`, underscores, `--no-a` and any unambiguous prefix."""
    name = arg.partition("=")[0].partition(".")[0].replace("_", "-")
    if name.startswith("--no-"):
        name = "--" + name.removeprefix("--no-")
    return name.startswith("--") and name != "--" and flag.startswith(name)


def has_flag(args: Sequence[str], flag: str) -> bool:
    return any(_spells(arg, flag) for arg in args)


def is_switched_off(args: Sequence[str], flag: str) -> bool:
    """Whether the last mention of a switch is its `--no-` form."""
    mentions = [arg for arg in args if _spells(arg, flag)]
    return bool(mentions) and mentions[-1].startswith(("--no-", "--no_"))


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """The value that vLLM will take for `flag`, which is the last one given."""
    value = None
    for arg, following in zip(args, [*args[1:], None], strict=False):
        if _spells(arg, flag):
            value = arg.partition("=")[2] if "=" in arg else following
    return value


def keeps_no_stats(args: Sequence[str]) -> bool:
    return has_flag(args, "--disable-log-stats") and not is_switched_off(args, "--disable-log-stats")
