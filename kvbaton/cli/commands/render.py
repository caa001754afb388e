"""`kvbaton render`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvbaton.cli.commands.operator import Images, images_from
from kvbaton.cli.description import read
from kvbaton.cli.report import write
from kvbaton.operator.settings import Settings
from kvbaton.spec.manifest import parse_resource


def render(
    file: Annotated[Path, Option("--file", "-f", help="A ModelDeployment.")], images: Images = None
) -> None:
    """Print the Kubernetes objects and the engine commands for a resource. It needs no cluster.

    Example: kvbaton render -f examples/cpu.yaml
    """
    from kvbaton.cli import render

    # As the chart installs it, in a namespace of its own name.
    write(render.render(read(file, parse_resource), Settings(images_from(images), home="kvbaton")))
