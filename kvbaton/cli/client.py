"""How a command calls a server: its URL as people type it, the key, and one line for whatever goes wrong."""

import ipaddress
import os
import re
import socket
import urllib.request
from typing import Self, TypeVar

import aiohttp
import msgspec
from yarl import URL

from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import API_KEY_VARIABLE

T = TypeVar("T")

_CONNECT_SECONDS = 10
_MAX_ANSWER_BYTES = 64 * 2**20
# What people copy along with a server's address. Any other path is a gateway's prefix, and stays.
_ROUTE = re.compile(r"(/v1(/models|/completions|/chat/completions)?|/fleet|/probe)?/*$")


class RefusedError(KvbatonError):
    """The server answered, but not with success."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def server_url(text: str) -> str:
    """The server's root with no last slash, from a URL with or without a scheme, `/v1` or a last slash."""
    text = text.strip()
    if "@" in text:  # which is not quoted, since it may hold a password
        raise KvbatonError("the URL has a user name or password in it: leave that out, and give --api-key")
    try:
        url = URL(text if "://" in text else f"http://{text}")
        host = url.raw_host or ""
        host.encode("idna")
        # Someone who types a bare number means a port, but it would be dialled as an IPv4 address.
        named = re.fullmatch(r"[\w.:%-]+", host) and not host.isdigit()
        if url.scheme in ("http", "https") and named and url.port and not url.query_string:
            return str(url.origin()) + _ROUTE.sub("", url.raw_path, count=1)
    except ValueError:
        pass
    raise KvbatonError(f"{text[:200]!r} is not a server's URL: write it as http://HOST:PORT")


class Client:
    """Use it with `async with`. `get` and `post` raise only KvbatonError.

    For a stream, call `session` itself with `allow_redirects=False`, and word its faults with `unreachable`
    and `refused`. It carries the key, and limits neither its connections nor a call's time.
    """

    session: aiohttp.ClientSession

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url = server_url(url)
        self._key = key.strip() if key else None
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise KvbatonError("the API key cannot go in a header: use visible ASCII characters")
        self._proxy = _proxy_for(URL(self.url))

    async def __aenter__(self) -> Self:
        self.session = aiohttp.ClientSession(
            # Under any server's own time, or a POST could meet a connection as it closes.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            proxy=self._proxy,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def get(self, path: str, kind: type[T], seconds: float = 10) -> T:
        """The JSON at `path`, as msgspec reads it into `kind`."""
        return await self._call("GET", path, None, kind, seconds)

    async def post(self, path: str, body: object, kind: type[T], seconds: float = 10) -> T:
        return await self._call("POST", path, body, kind, seconds)

    async def _call(self, method: str, path: str, body: object, kind: type[T], seconds: float) -> T:
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS)
        content = bytearray()
        try:
            async with self.session.request(
                method, self.url + path, json=body, timeout=timeout, allow_redirects=False
            ) as answer:
                async for piece in answer.content.iter_any():
                    content += piece
                    if len(content) > _MAX_ANSWER_BYTES:
                        raise KvbatonError(f"{self.url}{path} answers with more than 64 MiB: check the URL")
        except (aiohttp.ClientError, OSError) as error:
            raise self.unreachable(error) from None
        if answer.status != 200:
            raise self.refused(path, answer.status, bytes(content))
        try:
            return msgspec.json.decode(content, type=kind)
        except (ValueError, RecursionError) as error:
            found = f"{self.url}{path} does not answer as expected ({error})"
            raise KvbatonError(f"{found}: check the URL and the server's version") from None

    def unreachable(self, error: Exception) -> KvbatonError:
        """For an `aiohttp.ClientError` or an `OSError`, which a timeout is too."""
        cause, cure = str(error) or type(error).__name__, "check the URL, and that the server is running"
        if isinstance(error, TimeoutError):
            cause = "no answer in time"
        elif isinstance(error, aiohttp.ClientConnectorCertificateError):
            why = getattr(error.certificate_error, "verify_message", error.certificate_error)
            cause, cure = f"its certificate is refused: {why}", "name its authority's file in SSL_CERT_FILE"
        elif isinstance(error, aiohttp.ClientSSLError):
            cause, cure = "the TLS handshake failed", "try http:// if it serves plain HTTP"
        elif isinstance(error, aiohttp.ClientConnectorError):
            if isinstance(error.os_error, socket.gaierror):
                cause = "its host name is not known"
            elif error.os_error.errno:
                cause = os.strerror(error.os_error.errno).lower()
        elif isinstance(error, aiohttp.ClientHttpProxyError):
            cause = f"the proxy answers {error.status}"
        elif isinstance(error, aiohttp.ClientResponseError):
            cause = "what it says is not HTTP"
        elif isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError):
            cause = "it closed the connection"
        way = f" through the proxy at {self._proxy.host}" if self._proxy else ""
        return KvbatonError(f"cannot reach {self.url}{way} ({cause}): {cure}")

    def refused(self, path: str, status: int, body: bytes) -> RefusedError:
        """For any status but 200."""
        cure = f"with --api-key or in {API_KEY_VARIABLE}"
        if status in (401, 403) and self._key:
            message = f"{self.url} refuses the API key ({status}): give the right one {cure}"
        elif status == 401:
            message = f"{self.url} needs an API key: give it {cure}"
        elif 300 <= status < 400:
            message = f"{self.url}{path} redirects elsewhere ({status}): give the URL that it leads to"
        else:
            said = _message(body)
            message = f"{self.url}{path} answers {status}" + (f": {said}" if said else "")
        return RefusedError(status, message)


def _message(body: bytes) -> str:
    """What an error says in OpenAI's shape or FastAPI's. A gateway's page of HTML says nothing."""
    try:
        found = msgspec.json.decode(body)
        for name in ("error", "message", "detail"):
            if isinstance(found, dict):
                found = found.get(name, found)
    except (ValueError, RecursionError):
        return ""
    return found[:300] if isinstance(found, str) else ""


def _proxy_for(url: URL) -> URL | None:
    """As curl chooses it, but never for this machine. aiohttp's `trust_env` would also send ~/.netrc."""
    host = url.host or ""
    try:
        address = ipaddress.ip_address(host)
        local = address.is_loopback or address.is_unspecified
    except ValueError:
        local = host.rstrip(".").rpartition(".")[2] == "localhost"
    proxy = urllib.request.getproxies().get(url.scheme)
    if local or not proxy or urllib.request.proxy_bypass(f"{host}:{url.port}"):
        return None
    try:
        found = URL(proxy if "://" in proxy else f"http://{proxy}")
        if found.scheme in ("http", "https") and found.host:
            return found
    except ValueError:
        pass
    raise KvbatonError(f"{url.scheme}_proxy is not an HTTP proxy's URL: mend it, or add {host} to no_proxy")
