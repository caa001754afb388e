"""`kvbaton router`."""

from typing import Annotated

from typer import Option

from kvbaton.cli.addresses import LOOPBACK, worker_url
from kvbaton.cli.commands.options import CODEC_HELP, SPLIT_HELP, ApiKey, Host, Port, check_key
from kvbaton.errors import KvbatonError
from kvbaton.protocol.routes import deployment_secret
from kvbaton.protocol.transfer import Codec
from kvbaton.spec.deployment import Split


def router(
    decode: Annotated[list[str], Option(metavar="URL", help="A decode engine. Repeat it for more.")],
    prefill: Annotated[
        list[str] | None, Option(metavar="URL", help="A prefill engine. Repeat it for more.")
    ] = None,
    codec: Annotated[Codec, Option(help=CODEC_HELP)] = "c8",
    split: Annotated[Split, Option(help=SPLIT_HELP)] = "always",
    api_key: ApiKey = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
) -> None:
    """Run the OpenAI-compatible front door, for engines that were started elsewhere.

    Example: kvbaton router --prefill http://192.0.2.1:8100 --decode http://192.0.2.2:8200
    """
    if split == "always" and not prefill:
        raise KvbatonError("no prefill engine given: add --prefill URL, or --split never")
    check_key(api_key)
    from kvbaton.cli.routing import run_router
    from kvbaton.router.config import RouterConfig

    config = RouterConfig(
        prefill=tuple(map(worker_url, prefill or [])),
        decode=tuple(map(worker_url, decode)),
        codec=codec,
        split=split,
        api_key=api_key,
        secret=deployment_secret(),
    )
    run_router(config, host=host, port=port)
