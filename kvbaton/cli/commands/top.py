"""`kvbaton top`."""

from typing import Annotated

from typer import Option

from kvbaton.cli.commands.options import Json, Key, Url
from kvbaton.errors import KvbatonError
from kvbaton.protocol.stats import SHARED_SECONDS

_LONGEST_SECONDS = 3600


def top(
    url: Url,
    interval: Annotated[
        float, Option(metavar="SECONDS", help="Between two readings. Rates and latencies cover this long.")
    ] = 2,
    api_key: Key = None,
    as_json: Json = False,
) -> None:
    """Watch a fleet's workers, queues, cache use, hits, hand-overs and latency. q or Ctrl-C ends it.

    When piped, or with --json, it reports on one interval and exits.

    Example: kvbaton top http://127.0.0.1:8000
    """
    if not SHARED_SECONDS <= interval <= _LONGEST_SECONDS:
        raise KvbatonError(
            f"--interval is {interval:g}: give from {SHARED_SECONDS:g} to {_LONGEST_SECONDS} seconds"
        )
    from kvbaton.cli.top import watch

    watch.run(url, api_key, interval, as_json=as_json)
