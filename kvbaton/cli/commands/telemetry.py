"""The flag for the format of logs, which the commands that keep running share."""

from typing import Annotated

from typer import Option

from kvbaton.cli import logs
from kvbaton.protocol.cluster import LOG_FORMAT_VARIABLE
from kvbaton.protocol.logs import LogFormat


def _use(log_format: LogFormat | None) -> LogFormat | None:
    logs.use_format(log_format)
    return log_format


LogFormatFlag = Annotated[
    LogFormat | None,
    Option(
        envvar=LOG_FORMAT_VARIABLE,
        help="With json, every line is one object, and the router logs each request.",
        show_default="text",
        callback=_use,
        is_eager=True,  # so that a fault in another flag is reported in this format too
    ),
]
