"""Reading a request's body and sending a whole response, in bare ASGI."""

from urllib.parse import quote_from_bytes

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvbaton.router.errors import ApiError
from kvbaton.router.formats import body

_PRINTABLE = bytes(range(0x20, 0x7F))


def header_text(value: bytes) -> str:
    """A client's header for an engine, which may log it or send it back. Odd bytes are percent-encoded."""
    return quote_from_bytes(value, _PRINTABLE) if value.translate(None, _PRINTABLE) else value.decode()


async def read_body(scope: Scope, receive: Receive) -> bytes:
    """Raises ApiError for one that is too large or too slow, or that there is no room for."""
    size = int(dict(scope["headers"]).get(b"content-length", b"").lstrip(b"0") or 0)
    connection = scope["connection"]
    received = bytearray()  # a list of reads could weigh forty times their bytes
    while max(size, len(received)) <= body.MAX_BYTES:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if connection.refusal:
            raise connection.take_refusal()
        part: bytes = message["body"]
        if not (received or message["more_body"]):
            return part
        received += part
        if len(received) <= body.MAX_BYTES and not message["more_body"]:
            return bytes(received)
    raise ApiError(413, f"The request body is larger than {body.MAX_BYTES // 2**20} MiB.")


async def respond(send: Send, status: int, headers: list[tuple[bytes, bytes]], content: bytes) -> None:
    headers = [*headers, (b"content-length", b"%d" % len(content))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": content})
