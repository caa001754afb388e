"""Reading users' vLLM flags as vLLM will, and refusing the few that kvbaton must set itself."""

from collections.abc import Sequence

_SIZE = "set prefill.tensorParallel and decode.tensorParallel (--prefill-tp, --decode-tp) instead"
_ONLY_TENSOR = "only tensor parallelism is supported; for more engines set replicas (--prefill, --decode)"
_PLAIN_HTTP = "the router reaches its workers by plain HTTP, so remove it"
_TLS = "the router reaches its workers by plain HTTP, so end TLS in a proxy in front of the router"

# Each with what to do instead.
_OWNED = {
    "--model": "set model (the MODEL argument) instead",
    "--host": "give --host to kvbaton itself, before the `--`",
    "--port": "give --port to kvbaton itself, before the `--`",
    "--tensor-parallel-size": _SIZE,
    "--pipeline-parallel-size": _ONLY_TENSOR,
    "--data-parallel-size": _ONLY_TENSOR,
    "--data-parallel-size-local": _ONLY_TENSOR,
    "--decode-context-parallel-size": _ONLY_TENSOR,
    "--prefill-context-parallel-size": _ONLY_TENSOR,
    "--nnodes": _ONLY_TENSOR,
    "--kv-transfer-config": "set kvTransfer instead",
    "--kv-events-config": "remove it",
    "--api-key": "it would lock the router out, so give --api-key to `kvbaton serve` or `kvbaton router`",
    "--uds": _PLAIN_HTTP,
    "--grpc": _PLAIN_HTTP,
    "--headless": _PLAIN_HTTP,
    "--ssl-certfile": _TLS,
    "--ssl-keyfile": _TLS,
    # vLLM ranks a file's settings below every flag, so our defaults would silently beat them.
    "--config": "list that file's flags in engineArgs, or after the `--`",
}

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-n": "--nnodes",
}


def _spells(arg: str, flag: str) -> bool:
    """vLLM takes `--a=b`, `--a.key`, underscores, `--no-a`, short forms, and any unambiguous prefix."""
    name = arg.partition("=")[0].partition(".")[0].replace("_", "-")
    name = _SHORT.get(name, name)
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


def check_engine_args(args: tuple[str, ...]) -> tuple[str, ...]:
    """Raise ValueError for a list that vLLM would misread, or that sets a flag of ours."""
    if args and not args[0].startswith("-"):
        raise ValueError(f"{args[0]!r} follows no flag; start with a vLLM flag, such as --max-model-len")
    for arg in args:
        name = arg.partition("=")[0]
        if "\0" in arg or arg == "--":
            raise ValueError(f"{arg!r} cannot be passed to vLLM; remove it")
        if name.startswith("--") and " " in name:
            raise ValueError(f"{arg!r} is one item; make the flag and its value two items, or join them by =")
        for flag, cure in _OWNED.items():
            if _spells(arg, flag):
                raise ValueError(f"vLLM's {name} cannot be set here: {cure}")
    return args
