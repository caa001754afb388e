"""`kvbaton operator`."""

import os
import re
from typing import Annotated

from typer import Option

from kvbaton.cli import logs
from kvbaton.cli.addresses import LOOPBACK
from kvbaton.cli.commands.telemetry import LogFormatFlag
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
Scrapers = Annotated[
    list[str] | None,
    Option(
        "--scraper",
        metavar="NS/NAME",
        help="Lets the pods in NS with the label app.kubernetes.io/name=NAME scrape engines. May repeat.",
    ),
]
_SCRAPER = re.compile(
    r"([a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?)/([A-Za-z0-9](?:[-.\w]{0,61}[A-Za-z0-9])?)", re.A
)


def _scraper(text: str) -> tuple[str, str]:
    if not (match := _SCRAPER.fullmatch(text)):
        raise KvbatonError(f"--scraper is {text!r}: write NAMESPACE/NAME, such as monitoring/prometheus")
    return match[1], match[2]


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
    scrapers: Scrapers = None,
    log_format: LogFormatFlag = None,
) -> None:
    """Run the Kubernetes operator. The chart does this for you; outside a pod it uses KUBECONFIG.

    Example: kvbaton operator --namespace models
    """
    home = os.environ.get("KVBATON_POD_NAMESPACE")
    settings = Settings(images_from(images), namespace, home, scrapers=tuple(map(_scraper, scrapers or ())))
    import uvloop
    from yarl import URL

    from kvbaton.operator.controller import operate

    logs.send_log_to()
    host = os.environ.get(POD_IP, LOOPBACK)
    health = URL.build(scheme="http", host=host, port=health_port, path="/healthz")
    uvloop.run(operate(settings, str(health) if health_port else None))
