"""The node with rank 0. It has the engine's server, so it decides when the group is ready and ends."""

import asyncio
import contextlib
import hmac

from aiohttp import web

from kvbaton.cli import report, watch
from kvbaton.cli.group import lifeline
from kvbaton.cli.group.lifeline import Drain, End, Failed, Join, Lifeline, Message, Ready, Start
from kvbaton.cli.group.node import Node
from kvbaton.cli.lifetime import first_of
from kvbaton.cli.worker import Worker
from kvbaton.errors import KvbatonError
from kvbaton.protocol.routes import SECRET_HEADER, deployment_secret, secret_proof

# Nodes that fail of one fault report within about this long of each other.
_SAME_FAULT_SECONDS = 1.0


class Leader:
    def __init__(self, node: Node, address: str, url: str, stall_seconds: int) -> None:
        """`address` is where the other nodes' ranks find this one's, and `url` is the engine's server."""
        self._node = node
        self._address = address
        self._url = url
        self._stall_seconds = stall_seconds
        self._followers: dict[int, Lifeline] = {}
        self._causes: dict[int, str] = {}
        self._complete = asyncio.Event()
        self._failed = asyncio.Event()
        self._explained = asyncio.Event()
        self._over = False

    def routes(self) -> list[web.RouteDef]:
        return [web.get(lifeline.PATH, self._admit)] if self._node.terms.nodes > 1 else []

    async def run(self) -> None:
        node = self._node
        if node.terms.nodes > 1:
            self._show_missing()
            await first_of(self._complete.wait(), node.leaving.wait())
        if node.leaving.is_set():
            return
        async with contextlib.AsyncExitStack() as stack:
            end = End(lifeline.blame(node.terms, {0: "it was told to stop at once"}))
            try:
                await self._tell(Start(self._address))
                node.phase = "loading"
                worker = await stack.enter_async_context(node.engine(self._address))
                await first_of(self._serve(), self._hear(worker), self._inquire())
                end = End(lifeline.blame(node.terms, self._causes) if self._causes else None)
            finally:
                # Before our engine stops, or the followers would take its loss for a fault.
                node.phase, self._over = "stopping", True
                await self._tell(end)
        if end.error:
            raise KvbatonError(end.error)

    async def _serve(self) -> None:
        """Returns once drained."""
        node = self._node
        await first_of(watch.until_up(self._url), node.leaving.wait())
        if not node.leaving.is_set() and not self._causes:
            node.phase = report.READY
            report.say(f"Ready for {node.terms.command} at {self._url}")
            await self._tell(Ready())
            await first_of(self._watch_progress(), node.leaving.wait())
            await self._tell(Drain())
            report.say(f"Draining, for up to {node.drain_seconds} s")
            await watch.drain(self._url, node.drain_seconds)
            report.say("Stopping the engine, which vLLM may log as an error")
        if self._causes:
            await asyncio.Future()

    async def _watch_progress(self) -> None:
        self._fail(0, await watch.until_stuck(self._url, self._node.terms.command, self._stall_seconds))
        await asyncio.Future()

    async def _hear(self, worker: Worker) -> None:
        self._fail(0, await worker.ended())
        await asyncio.Future()

    def _fail(self, rank: int, cause: str) -> None:
        self._node.phase = "failed"
        self._causes.setdefault(rank, cause)
        self._failed.set()
        if len(self._causes) == self._node.terms.nodes or not lifeline.is_echo(self._causes[rank]):
            self._explained.set()

    async def _inquire(self) -> None:
        """One node's fault fells the others' ranks too, and the first to report may be a mere victim."""
        await self._failed.wait()
        await first_of(self._explained.wait(), asyncio.sleep(lifeline.INQUEST_SECONDS))
        if len(self._causes) < self._node.terms.nodes:
            await asyncio.sleep(_SAME_FAULT_SECONDS)

    async def _tell(self, message: Message) -> None:
        await asyncio.gather(*(line.send(message) for line in self._followers.values()))

    async def _admit(self, request: web.Request) -> web.StreamResponse:
        proof = request.headers.get(SECRET_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(proof, secret_proof(deployment_secret()).encode()):
            raise web.HTTPForbidden
        if self._over or self._causes:
            raise web.HTTPServiceUnavailable  # a node that restarted quickly must wait for our successor
        socket = web.WebSocketResponse(heartbeat=lifeline.HEARTBEAT_SECONDS, timeout=1)
        await socket.prepare(request)
        line = Lifeline(socket)
        join = await line.receive()
        if not isinstance(join, Join):
            await line.send(End("the leader cannot read this node's greeting: run one version on all nodes"))
        elif objection := lifeline.objection(self._node.terms, join, self._followers):
            report.complain("warning", f"refused a node at {request.remote}: {objection}")
            await line.send(End(f"the leader refused this node: {objection}"))
        else:
            await self._keep(join.rank, line)
        return socket

    async def _keep(self, rank: int, line: Lifeline) -> None:
        self._followers[rank] = line
        self._show_missing()
        if len(self._followers) == self._node.terms.nodes - 1:
            self._complete.set()
        while message := await line.receive():
            if isinstance(message, Failed):
                self._fail(rank, message.cause)
            elif isinstance(message, Drain):
                self._node.leaving.set()
        if not self._complete.is_set():  # nothing has started, so its place is simply free again
            del self._followers[rank]
            self._show_missing()
        elif not self._over:
            self._fail(rank, "its lifeline broke, so it was killed or cannot be reached")

    def _show_missing(self) -> None:
        missing = [str(rank) for rank in range(1, self._node.terms.nodes) if rank not in self._followers]
        if missing and not self._node.leaving.is_set():
            self._node.phase = f"waiting for node {', '.join(missing)}"
            report.say(self._node.phase.capitalize())
