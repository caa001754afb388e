"""The command line. Each command imports what it runs, so that help and mistakes are answered at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kvbaton.cli.addresses import LOOPBACK, worker_url
from kvbaton.cli.description import described
from kvbaton.cli.report import API_KEY_VARIABLE, complain
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.routes import deployment_secret
from kvbaton.protocol.transfer import Codec
from kvbaton.spec.deployment import Split, Transport

app = typer.Typer(
    help="Serve language models with prefill and decode on separate vLLM engines.\n\n"
    "Example: kvbaton serve HuggingFaceTB/SmolLM2-135M-Instruct",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_CODEC = "How the cache travels: c8 is int8 and lossy, none is bit for bit."
_SPLIT = "With never, decode engines run whole requests."

Words = Annotated[
    list[str] | None,
    Argument(
        metavar="MODEL [-- VLLM FLAGS]",
        help="A Hugging Face model id or a folder. All after -- goes to vLLM.",
        show_default=False,
    ),
]
File = Annotated[
    Path | None,
    Option("--file", "-f", help="A ModelDeployment, in place of MODEL and the flags that it has fields for."),
]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="PORT", help="The port to listen on; 0 picks one.")]
# Whoever has set vLLM's variable expects the front door to be locked.
ApiKey = Annotated[
    str | None,
    Option(envvar=[API_KEY_VARIABLE, "VLLM_API_KEY"], metavar="KEY", help="The key that clients must send."),
]


@app.command()
def serve(
    words: Words = None,
    file: File = None,
    prefill: Annotated[int | None, Option(metavar="N", help="Prefill engines.", show_default="1")] = None,
    decode: Annotated[int | None, Option(metavar="N", help="Decode engines.", show_default="1")] = None,
    prefill_tp: Annotated[
        int | None, Option(metavar="T", help="Prefill's TP size.", show_default="1")
    ] = None,
    decode_tp: Annotated[int | None, Option(metavar="T", help="Decode's TP size.", show_default="1")] = None,
    codec: Annotated[Codec | None, Option(help=_CODEC, show_default="c8")] = None,
    split: Annotated[Split | None, Option(help=_SPLIT, show_default="always")] = None,
    api_key: ApiKey = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
) -> None:
    """Run the whole system on this machine: prefill engines, decode engines and the router.

    Example: kvbaton serve HuggingFaceTB/SmolLM2-135M-Instruct --prefill-tp 3 -- --max-model-len 4096
    """
    fields = {
        "prefill.replicas": prefill,
        "decode.replicas": decode,
        "prefill.tensorParallel": prefill_tp,
        "decode.tensorParallel": decode_tp,
        "kvTransfer.codec": codec,
        "router.split": split,
    }
    spec = described(file, words or [], fields)
    _check_key(api_key)
    from kvbaton.cli.serve import serve

    serve(spec, host=host, port=port, api_key=api_key)


def _add_worker_command(role: Role, default_port: int) -> None:
    @app.command(
        role,
        help=f"Run one {role} engine, for a router to use.\n\n"
        f"Example: kvbaton {role} HuggingFaceTB/SmolLM2-135M-Instruct --host 192.0.2.1 --tp 3",
    )
    def work(
        words: Words = None,
        file: File = None,
        tp: Annotated[int | None, Option(metavar="T", help="The TP size.", show_default="1")] = None,
        transport: Annotated[
            Transport | None, Option(help="What Mooncake uses.", show_default="auto")
        ] = None,
        host: Annotated[
            str, Option(help="The address to listen on. With 0.0.0.0, set VLLM_HOST_IP to the one to dial.")
        ] = LOOPBACK,
        port: Port = default_port,
    ) -> None:
        spec = described(file, words or [], {f"{role}.tensorParallel": tp, "kvTransfer.transport": transport})
        from kvbaton.cli.alone import run_worker

        run_worker(spec, role, host=host, port=port)


_add_worker_command("prefill", 8100)
_add_worker_command("decode", 8200)


@app.command()
def router(
    decode: Annotated[list[str], Option(metavar="URL", help="A decode engine. Repeat it for more.")],
    prefill: Annotated[
        list[str] | None, Option(metavar="URL", help="A prefill engine. Repeat it for more.")
    ] = None,
    codec: Annotated[Codec, Option(help=_CODEC)] = "c8",
    split: Annotated[Split, Option(help=_SPLIT)] = "always",
    api_key: ApiKey = None,
    host: Host = LOOPBACK,
    port: Port = 8000,
) -> None:
    """Run the OpenAI-compatible front door, for engines that were started elsewhere.

    Example: kvbaton router --prefill http://192.0.2.1:8100 --decode http://192.0.2.2:8200
    """
    if split == "always" and not prefill:
        raise KvbatonError("no prefill engine given: add --prefill URL, or --split never")
    _check_key(api_key)
    from kvbaton.cli.alone import run_router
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


def _check_key(key: str | None) -> None:
    # An empty key is usually an unset shell variable, and must not leave the door open.
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise KvbatonError("the API key is empty or cannot go in a header: use visible ASCII characters")


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="kvbaton", standalone_mode=False))
    except KvbatonError as error:
        complain("error", str(error))
        sys.exit(1)
    except typer.TyperException as error:
        message = error.format_message().rstrip(".")
        hint = "vLLM's flags go after `--`; see --help" if "No such option" in message else "see --help"
        complain("error", f"{message} ({hint})")
        sys.exit(error.exit_code)
