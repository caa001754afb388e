"""From two prefill ranks' caches to one decode rank's, over the real Mooncake, between three processes."""

import contextlib
import multiprocessing
import os
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from kvbaton.cli.devices import devices
from kvbaton.decode_worker.load import Load
from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kernels.wire import DTYPES, Lines, Scales
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import Node
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.prefill_worker.leases import Leases
from kvbaton.prefill_worker.sender import Mark
from kvbaton.protocol.messages import Format, Grant, Piece
from kvbaton.protocol.transfer import DecodeParams
from tests.device import ends, machine
from tests.device.caches import empty, holding
from tests.kernels.caches import same_bits
from tests.protocol.world import descriptor, prompt

pytestmark = pytest.mark.device
LAYERS, TOKENS, HEADS, WIDTH = 3, 1000, 4, 128
ON_ASCEND = machine.chosen() == "ascend"


def shard(dtype, rank=0, ranks=1):
    planes = (
        Plane(str(layer), name, HEADS, WIDTH, lines, DTYPES.index(dtype))
        for layer in range(LAYERS)
        for name, lines in zip("KV", Lines, strict=True)
    )
    return Shard(tuple(planes), rank, ranks)


def by_the_reference(rows, target, dtype, name, scales):
    source, whole = holding("nd", rows), shard(rows.dtype)
    wanted = Format(name, (DTYPES.index(dtype),) * len(rows), TOKENS, "any" if scales else "")
    runs, size = codec.runs(whole, [Piece(at, 0, HEADS, 0, TOKENS - 1) for at in range(len(rows))], wanted)
    wire = torch.zeros(size, dtype=torch.uint8)
    assert ReferenceKernels(source.planes).pack(runs, source.blocks, wire, scales)
    end = len(target.blocks) * target.planes[0].block_size
    zeros = [codec.zero_run(shard(dtype), plane, TOKENS - 1, end) for plane in range(len(rows))]
    ReferenceKernels(target.planes).unpack(runs + zeros, target.blocks, wire)
    return target.storage


@pytest.fixture
def processes():
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        yield [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(3)]


@pytest.mark.parametrize(
    ("transport", "name", "dtype"),
    [
        ("auto", "none", torch.bfloat16),
        ("auto", "c8", torch.bfloat16),
        ("auto", "c8", torch.int8),
        ("tcp", "c8", torch.bfloat16),
    ],
    ids=str,
)
def test_decode_gets_what_the_reference_gives(processes, transport, name, dtype):
    generator, transfer = torch.Generator().manual_seed(0), uuid.uuid4().hex
    rows = torch.randn(2 * LAYERS, TOKENS, HEADS, WIDTH, generator=generator).bfloat16()
    inverses = (torch.rand(2 * LAYERS, HEADS, WIDTH, generator=generator) * 40 + 20).bfloat16()
    scales = Scales(tuple(inverses)) if dtype == torch.int8 else None
    layouts = ("nd-paged", "nz-paged" if scales else "hnd-paged") if ON_ASCEND else ("cuda-nhd", "cuda-hnd")
    sources = [holding(layouts[0], part) for part in rows.chunk(2, dim=2)]
    target, expected = (empty(layouts[1], dtype, LAYERS, *rows.shape[1:], 32) for _ in range(2))

    count = len(set(devices(machine.chosen(), os.environ))) if machine.chosen() in ("ascend", "cuda") else 1
    orders = [
        *(
            ("prefill", 2 * at % count, transport, shard(rows.dtype, at, 2), sources[at], None)
            for at in (0, 1)
        ),
        ("decode", 1 % count, transport, shard(dtype), target, scales),
    ]
    opening = [
        process.submit(ends.call, "open", *order) for process, order in zip(processes, orders, strict=True)
    ]
    addresses, transports = zip(*(one.result(300) for one in opening), strict=True)
    assert set(transports) <= (
        {"tcp"} if transport == "tcp" else {"ascend"} if ON_ASCEND else {"tcp", "rdma"}
    )

    scheduler = Node(
        Leases(descriptor("prefill", "boot"), Grant("", addresses[:2]), Timing()), Sockets(ends.HOST)
    )
    scheduler.start()
    with contextlib.closing(scheduler):
        with scheduler.locked() as leases:
            leases.offer(transfer, prompt("any"))
        for process, source in zip(processes, sources, strict=False):
            process.submit(ends.call, "advance", {transfer: Mark([source.blocks], TOKENS, TOKENS)}).result(60)
        params, grant = (
            DecodeParams(transfer, scheduler.address, "boot", name),
            Grant(transfer, addresses[:2]),
        )
        load = Load("request", params, "decode", grant, [target.blocks], 0, TOKENS - 1, TOKENS)
        failure, stored = processes[2].submit(ends.call, "load", load).result(180)
    for process in processes:
        process.submit(ends.call, "close").result(60)
    assert failure is None
    assert same_bits(stored, by_the_reference(rows, expected, dtype, name, scales))
