"""`kvbaton router`."""

import re
from typing import Annotated

from typer import Option

from kvbaton.cli.addresses import LOOPBACK, worker_url
from kvbaton.cli.commands.options import (
    CODEC_HELP,
    QUEUE_HELP,
    SPLIT_HELP,
    ApiKey,
    ApiKeyFile,
    Host,
    Port,
    check_keys,
)
from kvbaton.cli.commands.telemetry import LogFormatFlag
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import DEPLOYMENT, LONGEST_QUEUE, MAX_QUEUE, SETTLE_SECONDS
from kvbaton.protocol.routes import deployment_secret
from kvbaton.protocol.transfer import CodecSetting, Split
from kvbaton.router.config import Discovery, RouterConfig

_CLUSTER = "Under Kubernetes or another supervisor"
_LABEL_VALUE = r"[A-Za-z0-9]([-._A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_NAMESPACE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


def router(
    decode: Annotated[
        list[str] | None, Option(metavar="URL", help="A decode engine. Repeat it for more.")
    ] = None,
    prefill: Annotated[
        list[str] | None, Option(metavar="URL", help="A prefill engine. Repeat it for more.")
    ] = None,
    codec: Annotated[CodecSetting, Option(help=CODEC_HELP)] = "c8",
    split: Annotated[Split, Option(help=SPLIT_HELP)] = "always",
    max_queue: Annotated[int, Option(min=0, max=LONGEST_QUEUE, metavar="N", help=QUEUE_HELP)] = MAX_QUEUE,
    api_key: ApiKey = None,
    api_key_file: ApiKeyFile = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
    log_format: LogFormatFlag = None,
    discover: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"In place of URLs, follow the engines' pods that have the label {DEPLOYMENT}=NAME.",
            rich_help_panel=_CLUSTER,
        ),
    ] = None,
    namespace: Annotated[
        str | None, Option(metavar="NS", help="Where those pods are.", rich_help_panel=_CLUSTER)
    ] = None,
    control_port: Annotated[
        int | None,
        Option(
            min=0,
            max=65535,
            metavar="PORT",
            help="Serves /health, /ready, /fleet and /probe, with no API key.",
            show_default="none",
            rich_help_panel=_CLUSTER,
        ),
    ] = None,
    drain_seconds: Annotated[
        int | None,
        Option(
            min=0,
            max=86400,
            metavar="S",
            help=f"On SIGTERM, take requests for {SETTLE_SECONDS} s more, and give them this long to end.",
            show_default="stop at once",
            rich_help_panel=_CLUSTER,
        ),
    ] = None,
) -> None:
    """Run the OpenAI-compatible front door, for engines that were started elsewhere.

    Set OTEL_EXPORTER_OTLP_ENDPOINT to send traces there.

    Example: kvbaton router --prefill http://192.0.2.1:8100 --decode http://192.0.2.2:8200
    """
    discovery = _discovery(discover, namespace)
    if discovery and (prefill or decode):
        raise KvbatonError("--discover finds the engines itself: drop it, or drop --prefill and --decode")
    if not discovery and not decode:
        raise KvbatonError("no decode engine given: add --decode URL, or --discover NAME in a cluster")
    if not discovery and split != "never" and not prefill:
        raise KvbatonError("no prefill engine given: add --prefill URL, or --split never")
    if port and control_port == port:
        raise KvbatonError(f"--control-port is {port}, as is --port: give it another")
    check_keys(api_key, api_key_file)
    from kvbaton.cli.routing import run_router

    config = RouterConfig(
        prefill=tuple(map(worker_url, prefill or [])),
        decode=tuple(map(worker_url, decode or [])),
        codec=codec,
        split=split,
        max_queue=max_queue,
        api_key=api_key,
        api_key_file=api_key_file,
        secret=deployment_secret(),
        discovery=discovery,
    )
    run_router(config, host=host, port=port, control_port=control_port, drain_seconds=drain_seconds)


def _discovery(name: str | None, namespace: str | None) -> Discovery | None:
    if name is None and namespace is None:
        return None
    if name is None or namespace is None:
        raise KvbatonError("--discover and --namespace go together: give both, or neither")
    if not re.fullmatch(_LABEL_VALUE, name):
        raise KvbatonError(f"--discover is {name!r}: give the value of the pods' label {DEPLOYMENT}")
    if not re.fullmatch(_NAMESPACE, namespace):
        raise KvbatonError(
            f"--namespace is {namespace!r}: use up to 63 lower-case letters, digits and dashes"
        )
    return Discovery(name, namespace)
