"""How a worker's HTTP server asks its scheduler and ranks, which are other processes, about themselves."""

import asyncio
import functools
import hashlib
import re
from collections import Counter
from collections.abc import AsyncGenerator, Sequence

import zmq
import zmq.asyncio

from kvbaton.protocol import messages
from kvbaton.protocol.messages import Changed, Follow, Inspect, Message, Report
from kvbaton.protocol.prefixes import HEARTBEAT_SECONDS, Update
from kvbaton.protocol.transfer import Receipt

_PATIENCE_SECONDS = 5
# One for each rank and question. ZeroMQ's default of 1,023 is too few for several scrapes of a wide engine.
_MAX_SOCKETS = 16384


def scheduler_address(engine_id: str) -> str:
    """Of data-parallel rank 0, which is on the server's node. An abstract socket leaves no file behind."""
    engine_id = re.sub(r"_dp0$", "", engine_id)  # vLLM adds this in the scheduler's process only
    return f"ipc://@kvbaton-{hashlib.sha256(engine_id.encode()).hexdigest()[:32]}"


@functools.cache
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return context


def _dial(address: str) -> zmq.asyncio.Socket:
    socket = _context().socket(zmq.DEALER)
    socket.linger = 0
    socket.ipv6 = "[" in address
    socket.connect(address)
    return socket


async def follow(feed: str, secret: bytes) -> AsyncGenerator[Update, None]:
    """One scheduler's updates, from a snapshot on. Raises TimeoutError."""
    question = Follow("")
    with _dial(feed) as socket:
        while True:
            async with asyncio.timeout(HEARTBEAT_SECONDS + _PATIENCE_SECONDS):
                await socket.send(messages.encode(question, secret))
                answer = messages.decode(await socket.recv(), secret)
            assert isinstance(answer, Changed)
            yield answer.update
            question = Follow("", answer.update.sequence, answer.update.free)


async def inspect(address: str, secret: bytes, transfer: str = "", first: Message | None = None) -> Report:
    """Any message `first` has been handled by the time of the report. Raises TimeoutError."""
    with _dial(address) as socket:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            for message in (first, Inspect(transfer)):
                if message is not None:
                    await socket.send(messages.encode(message, secret))
            report = messages.decode(await socket.recv(), secret)
    assert isinstance(report, Report)
    return report


async def inspect_schedulers(
    address: str, secret: bytes, transfer: str = "", first: Message | None = None
) -> list[Report]:
    """One report per data-parallel rank. `address` is that of rank 0, which knows the others."""
    leader = await inspect(address, secret, transfer, first)
    assert leader.descriptor
    others = (inspect(other, secret, transfer, first) for other in leader.descriptor.endpoints[1:])
    return [leader, *await asyncio.gather(*others)]


async def inspect_ranks(scheduler: Report, secret: bytes) -> list[Report]:
    return await asyncio.gather(*(inspect(rank, secret, scheduler.transfer) for rank in scheduler.ranks))


def worker_figures(reports: Sequence[Report]) -> Counter[str]:
    """Sums over one scheduler and its ranks, except that a transfer open on several of them counts once."""
    figures = Counter[str]()
    for report in reports:
        figures.update(report.figures)
    figures["transfers_open"] = max(report.figures["transfers_open"] for report in reports)
    return figures


def worker_receipt(scheduler: Report, ranks: Sequence[Report]) -> Receipt | None:
    """None until every rank has ended the transfer."""
    receipts = [report.receipt for report in ranks if report.receipt]
    if len(receipts) < len(ranks):
        return None
    return Receipt(
        failure=next((receipt.failure for receipt in receipts if receipt.failure), None),
        wire_bytes=sum(receipt.wire_bytes for receipt in receipts),
        raw_bytes=sum(receipt.raw_bytes for receipt in receipts),
        wire_seconds=max(receipt.wire_seconds for receipt in receipts),
        error_energy=sum(receipt.error_energy for receipt in receipts),
        signal_energy=sum(receipt.signal_energy for receipt in receipts),
        stall_seconds=scheduler.stall_seconds,
    )
