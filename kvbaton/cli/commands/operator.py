"""`kvbaton operator`."""

import logging
import os
from typing import Annotated

from typer import Option

from kvbaton.cli import report
from kvbaton.cli.addresses import LOOPBACK
from kvbaton.errors import KvbatonError
from kvbaton.operator.settings import IMAGE_KINDS, Settings, default_images
from kvbaton.protocol.cluster import POD_IP

Images = Annotated[
    list[str] | None,
    Option(
        "--image",
        metavar="KIND=IMAGE",
        help=f"A default image. Repeat it for more. The kinds: {', '.join(IMAGE_KINDS)}.",
    ),
]


def images_from(pairs: list[str] | None) -> dict[str, str]:
    images = default_images()
    for pair in pairs or ():
        kind, _, image = pair.partition("=")
        if kind not in IMAGE_KINDS or not image:
            raise KvbatonError(f"--image is {pair!r}: write KIND=IMAGE, with one of {', '.join(IMAGE_KINDS)}")
        images[kind] = image
    return images


def operator(
    namespace: Annotated[
        str | None, Option(metavar="NAME", help="The only namespace to watch.", show_default="all")
    ] = None,
    images: Images = None,
    health_port: Annotated[
        int | None, Option(min=1, max=65535, metavar="PORT", help="Serves /healthz, for a liveness probe.")
    ] = None,
) -> None:
    """Run the Kubernetes operator. The chart does this for you; outside a pod it uses KUBECONFIG.

    Example: kvbaton operator --namespace models
    """
    settings = Settings(images_from(images), namespace, os.environ.get("KVBATON_POD_NAMESPACE"))
    import uvloop
    from yarl import URL

    from kvbaton.operator.controller import operate

    report.send_log_to(logging.StreamHandler())
    host = os.environ.get(POD_IP, LOOPBACK)
    health = URL.build(scheme="http", host=host, port=health_port, path="/healthz")
    uvloop.run(operate(settings, str(health) if health_port else None))
