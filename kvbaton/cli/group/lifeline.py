"""What the nodes of an engine tell each other, over one WebSocket from each follower to the leader.

A follower sends `Join`. When all have, the leader sends `Start`, and later `Ready`. Any node may ask for a
`Drain`, and a follower reports what `Failed`. The leader's last word is always `End`.
"""

import asyncio
import contextlib
import re
from collections.abc import Mapping

import aiohttp
import msgspec
from aiohttp import web

from kvbaton.protocol.descriptor import Role

PATH = "/group"
# aiohttp pings after this much silence and waits half as long again, so a lost node is missed within 15 s.
HEARTBEAT_SECONDS = 10.0
# How long the leader waits for the real cause, when all that it has heard are echoes.
INQUEST_SECONDS = 12.0

_SEND_SECONDS = 2.0
_MAX_LINE_CHARACTERS = 700  # of one node's cause, so that a second fits beside it
# What a rank says when it is another that has failed.
_ECHO = re.compile(
    r"connection (reset|closed|refused)|broken pipe|timed out|logged no cause|died unexpectedly"
    r"|Dist\w+Error|ActorDied|ActorUnavailable",
    re.IGNORECASE,
)


class Terms(msgspec.Struct, frozen=True):
    """What all nodes must be given alike, each named for its flag."""

    command: Role
    nodes: int
    tp: int
    dp: int
    expert_parallel: bool
    executor: str
    port: int  # the ranks meet on the ports above it
    leader: str  # a stale DNS record can lead to another group, with the same sizes and the same secret
    pp: int = 1
    deterministic: bool = False


class Join(msgspec.Struct, tag=True):
    rank: int
    terms: Terms


class Start(msgspec.Struct, tag=True):
    leader: str  # the IP address at which the ranks meet


class Ready(msgspec.Struct, tag=True):
    pass


class Drain(msgspec.Struct, tag=True):
    pass


class Failed(msgspec.Struct, tag=True):
    cause: str


class End(msgspec.Struct, tag=True):
    error: str | None


Message = Join | Start | Ready | Drain | Failed | End


class Lifeline:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket

    async def send(self, message: Message) -> None:
        """A broken line is for the reader to find."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_SEND_SECONDS):
                await self._socket.send_bytes(msgspec.json.encode(message))

    async def receive(self) -> Message | None:
        """None once the line is broken. Pings are answered only while this is awaited."""
        frame = await self._socket.receive()
        if frame.type is aiohttp.WSMsgType.BINARY:
            with contextlib.suppress(msgspec.DecodeError):
                return _DECODER.decode(frame.data)
        return None


_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


def objection(ours: Terms, join: Join, taken: Mapping[int, object]) -> str | None:
    """Why the leader cannot admit a node."""
    for name in Terms.__struct_fields__:
        leader, theirs = getattr(ours, name), getattr(join.terms, name)
        if leader != theirs:
            flag = "the command" if name == "command" else "--" + name.replace("_", "-")
            return f"{flag} is {theirs} on node {join.rank} and {leader} on the leader: give all the same"
    if join.rank in taken or not 0 < join.rank < ours.nodes:
        return f"node rank {join.rank} is taken: give each node its own --node-rank, below {ours.nodes}"
    return None


def is_echo(cause: str) -> bool:
    return bool(_ECHO.search(cause))


def blame(terms: Terms, causes: Mapping[int, str]) -> str:
    """One line for the whole group, from each failed node's cause in the order that they were heard."""
    if terms.nodes == 1:
        return f"{terms.command} stopped: {causes[0]}"
    real = {rank: cause for rank, cause in causes.items() if not is_echo(cause)} or causes
    first: dict[str, int] = {}
    for rank, cause in real.items():
        first.setdefault(cause[:_MAX_LINE_CHARACTERS], rank)
    return f"{terms.command} stopped: " + "; ".join(f"node {rank}: {cause}" for cause, rank in first.items())
