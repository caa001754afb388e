"""The command reference, as Markdown, from the commands' own help."""

import html
import re

import typer
from typer.cli import get_docs_for_click

from kvbaton.cli.main import app


def page():
    command = typer.main.get_command(app)
    text = get_docs_for_click(obj=command, ctx=typer.Context(command), name="kvbaton", title="Commands")
    text = re.sub(r"(?m)^Example: (.*)$", r"```sh\n\1\n```", html.unescape(text))
    text = re.sub(r"(?m)^\* `(-h, )?--help`.*\n", "", text).replace("**Options**:\n\n\n", "")
    text = re.sub(r"(?m)^\* `(\w+)`: .*$", lambda row: _summary(command.commands[row[1]]), text)
    return re.sub(r"\[default: \((.*?)\)([];])", r"[default: \1\2", text).strip() + "\n"


def _summary(command):
    first = " ".join(command.help.split("\n\n")[0].split())
    return f"* [`{command.name}`](#kvbaton-{command.name}): {first}"
