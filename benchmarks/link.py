"""Cache to cache with no model running, against the best that Mooncake alone does with as many bytes.

Both ends are processes of their own on loopback. Ours is the product's whole path: claim, plan, pack, wire,
unpack and commit, between scattered blocks. Mooncake's is one contiguous region read into another.
"""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from kvbaton.decode_worker.claims import Claims
from kvbaton.decode_worker.load import Load
from kvbaton.decode_worker.rank import DecodeRank
from kvbaton.kernels.cpu import CpuKernels
from kvbaton.kernels.wire import DTYPES, Blocks, Lines, Pages
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.layout import CPU_LAYOUTS
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import Node
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.kv_transfer.rank import Cache
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.kv_transfer.transport import open_engine
from kvbaton.prefill_worker.leases import Leases
from kvbaton.prefill_worker.rank import PrefillRank
from kvbaton.prefill_worker.sender import Mark
from kvbaton.protocol.descriptor import Compatibility, Descriptor, Role
from kvbaton.protocol.messages import Grant, Prompt
from kvbaton.protocol.transfer import Codec, DecodeParams

HOST = "127.0.0.1"
LAYERS, HEADS, WIDTH, BLOCK, TOKENS = 32, 8, 128, 128, 8192  # Llama 3 8B in bf16: 1 GiB
BYTES = LAYERS * 2 * HEADS * WIDTH * 2 * TOKENS
ROUNDS = 9
PROMPT = Prompt("", "", "", "")
# Mooncake's settings are read once per process, so each of these is tried in a pair of its own.
SLICES = (64 << 10, 256 << 10, 1 << 20, 16 << 20)
PIECES = (2 << 20, 32 << 20, BYTES)


def make_cache(role: Role) -> tuple[Cache, Blocks]:
    used = TOKENS // BLOCK
    blocks = np.random.default_rng(role == "prefill").permutation(used + 16)[:used]
    planes, pages = [], []
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(used, HEADS, 2, BLOCK * WIDTH, generator=generator).bfloat16()
    for layer in range(LAYERS):
        memory = torch.zeros(used + 16, *values.shape[1:], dtype=values.dtype)
        if role == "prefill":
            memory[blocks] = values.roll(layer, 0)
        for name, lines, layout in zip("KV", Lines, CPU_LAYOUTS["vec"], strict=True):
            planes.append(Plane(str(layer), name, HEADS, WIDTH, lines, DTYPES.index(values.dtype)))
            pages.append(Pages(layout.view(memory[:, :, lines], BLOCK), lines))
    return Cache(Shard(tuple(planes), 0, 1), pages, CpuKernels(pages)), blocks


def checksums(cache: Cache, blocks: Blocks) -> list[int]:
    return [int(pages.view[block].view(torch.int16).sum()) for pages in cache.pages for block in blocks]


def describe(role: Role) -> Descriptor:
    same = Compatibility(0, "", "", "", "")
    return Descriptor(role, role, same, (), True, "", 1, "tcp", "numba", "bfloat16", BLOCK, TOKENS, 0)


def our_source(pipe: Connection) -> None:
    """Offers the cache for each (id, tokens) that it is sent."""
    cache, blocks = make_cache("prefill")
    rank = PrefillRank(cache, HOST, "tcp", Slots(), Timing())
    scheduler = Node(Leases(describe("prefill"), Grant("", (rank.address,)), Timing()), Sockets(HOST))
    rank.start()
    scheduler.start()
    pipe.send((scheduler.address, checksums(cache, blocks)))
    while order := pipe.recv():
        transfer, tokens = order
        with scheduler.locked() as leases, rank.locked() as sender:
            for ending in leases.take_closed():
                sender.close(ending)
            leases.offer(transfer, PROMPT)
            leases.schedule(transfer)
            sender.advance(transfer, Mark([blocks], tokens + 1, tokens + 1), time.monotonic())
        pipe.send(None)


def our_target(pipe: Connection) -> None:
    """Answers each (parameters, tokens) that it is sent with the seconds of one hand-over."""
    cache, blocks = make_cache("decode")
    rank = DecodeRank(cache, HOST, "tcp", Slots(), Timing())
    scheduler = Node(Claims(describe("decode"), (), Timing()), Sockets(HOST))
    rank.start()
    scheduler.start()
    while order := pipe.recv():
        params, tokens = order
        began, answer = time.perf_counter(), None
        with scheduler.locked() as claims:
            claims.open(params, PROMPT, time.monotonic())
        while answer is None:
            time.sleep(0.0002)
            with scheduler.locked() as claims:
                answer = claims.answer(params.transfer_id)
        assert isinstance(answer, Grant), answer
        with rank.locked() as receiver:
            receiver.begin(
                Load("", params, "decode", answer, [blocks], 0, tokens, tokens + 1), time.monotonic()
            )
        failure = rank.endings.get().failure
        seconds = time.perf_counter() - began
        assert failure is None, failure
        with scheduler.locked() as claims:
            claims.close(params.transfer_id, "done")
        pipe.send((seconds, checksums(cache, blocks)))


def bare_end(pipe: Connection, slice_bytes: int) -> None:
    """Says where its region is, and answers each (peer, address, piece) with the seconds to read it all."""
    os.environ["MC_TCP_SLICE_SIZE"] = str(slice_bytes)
    engine, region = open_engine(HOST), np.ones(BYTES, dtype=np.uint8)
    assert engine.register_memory(region.ctypes.data, BYTES) == 0
    pipe.send((f"{HOST}:{engine.get_rpc_port()}", region.ctypes.data))
    while order := pipe.recv():
        segment, address, piece = order
        began = time.perf_counter()
        # Polled, since Mooncake's blocking call spins on a core that the copy needs.
        handles = [
            engine.batch_transfer_async_read(segment, [region.ctypes.data + at], [address + at], [piece])
            for at in range(0, BYTES, piece)
        ]
        for handle in handles:
            while (status := engine.transfer_check_status(handle)) == 0:
                time.sleep(0.001)
            assert status == 1
        pipe.send(time.perf_counter() - began)


@contextlib.contextmanager
def process(target: Callable[..., None], *args: object) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=target, args=(theirs, *args))
    child.start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


@contextlib.contextmanager
def bare(slice_bytes: int) -> Iterator[Callable[[int], float]]:
    with process(bare_end, slice_bytes) as source, process(bare_end, slice_bytes) as target:
        where, _ = source.recv(), target.recv()

        def read(piece: int) -> float:
            target.send((*where, piece))
            return float(target.recv())

        yield read


@contextlib.contextmanager
def ours() -> Iterator[Callable[..., float]]:
    with process(our_source) as source, process(our_target) as target:
        endpoint, expected = source.recv()

        def hand_over(codec: Codec, tokens: int = TOKENS) -> float:
            transfer = uuid.uuid4().hex
            source.send((transfer, tokens))
            source.recv()
            target.send((DecodeParams(transfer, endpoint, "prefill", codec), tokens))
            seconds, found = target.recv()
            assert (found == expected) == (codec == "none" and tokens == TOKENS)
            return float(seconds)

        yield hand_over


def peak_memory() -> int:
    """The sum of the high-water marks of this process's children since the last call, in bytes."""
    total = 0
    for child in multiprocessing.active_children():
        status = Path(f"/proc/{child.pid}/status").read_text()
        total += int(status.partition("VmHWM:")[2].split()[0]) << 10
        Path(f"/proc/{child.pid}/clear_refs").write_text("5")
    return total


def report_memory() -> None:
    with ours() as hand_over:
        hand_over("c8", TOKENS // 10)
        peaks = []
        for tokens in (TOKENS // 10, TOKENS):
            peak_memory()
            hand_over("c8", tokens)
            peaks.append(peak_memory())
    slots = Slots()
    print(
        f"Unified buffer: {slots.count * slots.size >> 20} MiB a rank. From {TOKENS // 10} to {TOKENS} "
        f"tokens, the peak memory of both ends grows by {(peaks[1] - peaks[0]) / 2**20:.1f} MiB"
    )


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", MC_LOG_LEVEL="ERROR", MC_FORCE_TCP="1")
    tried = {}
    for slice_bytes in SLICES:
        with bare(slice_bytes) as read:
            tried |= {(slice_bytes, piece): min(read(piece) for _ in range(3)) for piece in PIECES}
    slice_bytes, piece = min(tried, key=tried.__getitem__)
    print(f"Mooncake is fastest with slices of {slice_bytes >> 10} KiB and pieces of {piece >> 20} MiB")
    with bare(slice_bytes) as read, ours() as hand_over:
        sides = {
            "Mooncake alone": lambda: read(piece),
            "none": lambda: hand_over("none"),
            "c8": lambda: hand_over("c8"),
        }
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for _, (name, side) in itertools.product(range(ROUNDS + 1), sides.items()):
            seconds[name].append(side())
    rates = {name: BYTES / statistics.median(found[1:]) for name, found in seconds.items()}
    for name, rate in rates.items():
        print(
            f"{name:15} {rate / 1e9:5.2f} GB/s of cache   {rate / rates['Mooncake alone']:.2f} of Mooncake's"
        )
    report_memory()


if __name__ == "__main__":
    main()
