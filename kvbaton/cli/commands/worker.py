"""`kvbaton prefill` and `kvbaton decode`."""

from typing import Annotated

import typer
from typer import Option

from kvbaton.cli.addresses import LOOPBACK
from kvbaton.cli.commands.options import File, Port, Words
from kvbaton.cli.description import described
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Transport


def add_worker_command(app: typer.Typer, role: Role, default_port: int) -> None:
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
