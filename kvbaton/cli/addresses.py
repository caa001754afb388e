"""Listening sockets, and the URLs that reach them."""

import errno
import socket
from collections.abc import Callable
from contextlib import ExitStack
from urllib.parse import urlsplit

from kvbaton.errors import KvbatonError
from kvbaton.protocol.addresses import http_url

LOOPBACK = "127.0.0.1"
_DRAWS = 20


def reserve(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Bind without listening, to a free port if `port` is 0.

    The kernel then gives the port to nobody by chance, yet an engine, which binds with SO_REUSEADDR many
    seconds later, can still take it.
    """
    try:
        # IPv4 first: `localhost` names both, and more clients can reach that one.
        family, kind, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        bound = socket.socket(family, kind)
    except (OSError, UnicodeError):
        raise _foreign(host) from None
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            raise KvbatonError(f"port {port} is in use: stop what holds it, or give another {flag}") from None
        if error.errno == errno.EACCES:
            raise KvbatonError(f"port {port} needs root: give a {flag} above 1023") from None
        raise _foreign(host) from None
    return bound


def reserve_engine(
    host: str, port: int, further: Callable[[int], range], taken: set[int], held: ExitStack
) -> socket.socket:
    """`reserve` an API's port and the `further` ones that follow from it, and add them all to `taken`.

    Reservations do not exclude each other, which is why our own engines' are listed.
    """
    for left in reversed(range(1 if port else _DRAWS)):
        with ExitStack() as draw:
            api = draw.enter_context(reserve(host, port))
            own = address_of(api)[1]
            ports = {own, *(each for each in further(own) if each < 2**16)}
            try:
                if ports & taken:
                    raise KvbatonError(f"port {min(ports & taken)} is wanted twice: give another --port")
                for each in ports - {own}:
                    draw.enter_context(reserve(host, each))
            except KvbatonError:
                if left:
                    continue
                raise
            held.push(draw.pop_all())
            taken |= ports
            break
    return api


def _foreign(host: str) -> KvbatonError:
    return KvbatonError(f"{host!r} is not an address of this machine: give --host one that is, or 0.0.0.0")


def address_of(bound: socket.socket) -> tuple[str, int]:
    host, port = bound.getsockname()[:2]
    return host, port


def url_of(bound: socket.socket) -> str:
    """How this machine reaches the socket."""
    host, port = address_of(bound)
    return http_url({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port)


def worker_url(text: str) -> str:
    """A worker's URL as the user typed it, where the scheme may be left out."""
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.path.strip("/"):
            return f"{url.scheme}://{url.netloc}"
    except ValueError:
        pass
    raise KvbatonError(f"{text!r} is not a worker's URL: write http://HOST:PORT, one for each flag")
