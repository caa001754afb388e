"""The command line: its commands, and how a mistake is reported."""

import sys

import typer

from kvbaton.cli.commands.bench import BenchCommand, bench
from kvbaton.cli.commands.calibrate import calibrate
from kvbaton.cli.commands.operator import operator
from kvbaton.cli.commands.plan import plan
from kvbaton.cli.commands.render import render
from kvbaton.cli.commands.router import router
from kvbaton.cli.commands.serve import serve
from kvbaton.cli.commands.top import top
from kvbaton.cli.commands.verify import verify
from kvbaton.cli.commands.worker import add_worker_command
from kvbaton.cli.report import complain
from kvbaton.errors import KvbatonError

app = typer.Typer(
    help="Serve language models with prefill and decode on separate vLLM engines.\n\n"
    "Example: kvbaton serve HuggingFaceTB/SmolLM2-135M-Instruct",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve)
add_worker_command(app, "prefill", 8100)
add_worker_command(app, "decode", 8200)
app.command()(router)
app.command()(operator)
app.command()(render)
app.command()(calibrate)
app.command()(top)
app.command()(verify)
app.command(cls=BenchCommand)(bench)
app.command()(plan)


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="kvbaton", standalone_mode=False))
    except KvbatonError as error:
        complain("error", str(error))
        sys.exit(1)
    except typer.TyperException as error:
        message = error.format_message().rstrip(".")
        context = getattr(error, "ctx", None)
        runs_vllm = context and any(each.name == "words" for each in context.command.params)
        hint = "vLLM's flags go after `--`; " if runs_vllm and "No such option" in message else ""
        complain("error", f"{message} ({hint}see --help)")
        sys.exit(error.exit_code)
