"""How a worker's HTTP server asks its scheduler and ranks, which are other processes, about themselves."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Sequence

import zmq
import zmq.asyncio

from kvbaton.protocol import messages
from kvbaton.protocol.messages import Inspect, Message, Report
from kvbaton.protocol.transfer import Receipt

_PATIENCE_SECONDS = 5


def scheduler_address(engine_id: str) -> str:
    """An abstract socket, which leaves no file behind."""
    return f"ipc://@kvbaton-{hashlib.sha256(engine_id.encode()).hexdigest()[:32]}"


async def inspect(address: str, secret: bytes, transfer: str = "", first: Message | None = None) -> Report:
    """Any message `first` has been handled by the time of the report. Raises TimeoutError."""
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.ipv6 = "[" in address
        socket.connect(address)
        async with asyncio.timeout(_PATIENCE_SECONDS):
            for message in (first, Inspect(transfer)):
                if message is not None:
                    await socket.send(messages.encode(message, secret))
            report = messages.decode(await socket.recv(), secret)
    assert isinstance(report, Report)
    return report


async def inspect_ranks(scheduler: Report, secret: bytes) -> list[Report]:
    return await asyncio.gather(*(inspect(rank, secret, scheduler.transfer) for rank in scheduler.ranks))


def worker_figures(reports: Sequence[Report]) -> Counter[str]:
    """Sums over the scheduler and ranks, except that a transfer open on several of them counts once."""
    figures = Counter[str]()
    for report in reports:
        figures.update(report.figures)
    figures["transfers_open"] = max(report.figures["transfers_open"] for report in reports)
    return figures


def worker_receipt(ranks: Sequence[Report]) -> Receipt | None:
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
    )
