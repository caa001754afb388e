"""`kvbaton verify`."""

from typing import Annotated

from typer import Option

from kvbaton.cli.commands.options import Json, Key, Url


def verify(
    url: Url,
    worker: Annotated[
        list[str] | None, Option(metavar="ID", help="Only this worker's pairs. Repeat it for more.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Check each pair, but do not time its link.")] = False,
    parallel: Annotated[
        int,
        Option(
            min=1, max=64, metavar="N", help="Links to time at once. Those that share a wire look slower."
        ),
    ] = 1,
    api_key: Key = None,
    as_json: Json = False,
) -> None:
    """Check a real hand-over through every pair of a fleet, and time its link. Exits with 1 on a failure.

    Example: kvbaton verify http://127.0.0.1:8000
    """
    from kvbaton.cli.verify import run_verify

    run_verify(url, api_key, worker or [], timed_at_once=0 if quick else parallel, as_json=as_json)
