"""A node with a rank above 0. It has only ranks, and runs them for as long as the leader says."""

import asyncio
import contextlib

import aiohttp

from kvbaton.cli import report
from kvbaton.cli.group import lifeline
from kvbaton.cli.group.lifeline import Drain, End, Failed, Join, Lifeline, Ready, Start
from kvbaton.cli.group.node import Node
from kvbaton.cli.lifetime import first_of
from kvbaton.cli.worker import Worker
from kvbaton.errors import KvbatonError
from kvbaton.protocol.addresses import http_url
from kvbaton.protocol.routes import SECRET_HEADER, SECRET_VARIABLE, deployment_secret, secret_proof

_RETRY_SECONDS = 0.5
_DIAL_SECONDS = 10.0
_MARGIN_SECONDS = 3.0  # for the leader's word to arrive, once it is due


class Follower:
    def __init__(self, node: Node, control_port: int) -> None:
        self._node = node
        self._url = http_url(node.terms.leader, control_port)
        self._cause: str | None = None  # why this node's own engine ended

    async def run(self) -> None:
        headers = {SECRET_HEADER: secret_proof(deployment_secret())}
        # The leader's name comes to resolve late, and to another address when its pod is replaced.
        connector = aiohttp.TCPConnector(use_dns_cache=False)
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            if joined := await first_of(self._join(session), self._give_up()):
                await self._follow(*joined)

    async def _give_up(self) -> None:
        await self._node.leaving.wait()

    async def _join(self, session: aiohttp.ClientSession) -> tuple[Lifeline, Start]:
        while True:
            try:
                async with asyncio.timeout(_DIAL_SECONDS):
                    socket = await session.ws_connect(
                        self._url + lifeline.PATH,
                        heartbeat=lifeline.HEARTBEAT_SECONDS,
                        timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    )
            except (aiohttp.ClientError, TimeoutError) as error:
                if isinstance(error, aiohttp.WSServerHandshakeError) and error.status == 403:
                    raise KvbatonError(
                        f"the leader refused this node: {SECRET_VARIABLE} differs, so give all the same"
                    ) from None
                self._show(f"waiting for the leader at {self._url} ({_obstacle(error)})")
            else:
                line = Lifeline(socket)
                await line.send(Join(self._node.rank, self._node.terms))
                self._show("waiting for the other nodes")
                match await line.receive():
                    case Start() as start:
                        return line, start
                    case End(str(refusal)):
                        raise KvbatonError(refusal)
                await socket.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, line: Lifeline, start: Start) -> None:
        node = self._node
        node.phase = "loading"
        async with contextlib.AsyncExitStack() as stack:
            try:
                worker = await stack.enter_async_context(node.engine(start.leader))
                end = await first_of(self._obey(line), self._report(worker, line), self._leave(line))
            except asyncio.CancelledError:
                await line.send(Failed("it was told to stop at once"))
                raise
            finally:
                node.phase = "stopping"
        if end.error:
            raise KvbatonError(end.error)

    async def _obey(self, line: Lifeline) -> End:
        while message := await line.receive():
            if isinstance(message, End):
                return message
            if isinstance(message, Drain):
                self._node.phase = "draining"
            elif isinstance(message, Ready) and not self._cause:
                self._show(report.READY)
        return self._alone({0: "its lifeline broke, so it was killed or cannot be reached"})

    async def _report(self, worker: Worker, line: Lifeline) -> End:
        self._cause = await worker.ended()
        self._node.phase = "failed"
        await line.send(Failed(self._cause))
        await asyncio.sleep(lifeline.INQUEST_SECONDS + _MARGIN_SECONDS)
        return self._alone({})

    async def _leave(self, line: Lifeline) -> End:
        """Our ranks serve the leader's requests, so they stay until it has drained."""
        await self._node.leaving.wait()
        await line.send(Drain())
        await asyncio.sleep(self._node.drain_seconds + _MARGIN_SECONDS)
        await line.send(Failed("its drain ran out before the leader's did"))
        return End(None)

    def _alone(self, causes: dict[int, str]) -> End:
        """The end as this node sees it, with no word from the leader."""
        own = {self._node.rank: self._cause} if self._cause else {}
        return End(lifeline.blame(self._node.terms, own | causes))

    def _show(self, phase: str) -> None:
        if phase != self._node.phase:
            self._node.phase = phase
            report.say(phase[0].upper() + phase[1:])


def _obstacle(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    if isinstance(error, aiohttp.WSServerHandshakeError):
        return f"it answered {error.status}"
    return "it does not answer"
