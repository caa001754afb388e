"""The real Mooncake, the real threads and the real sockets, with no engine."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid

import pytest
import torch

from kvbaton.decode_worker.load import Load
from kvbaton.decode_worker.rank import DecodeRank
from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import Node
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.kv_transfer.transport import Transport
from kvbaton.prefill_worker.leases import Leases
from kvbaton.prefill_worker.rank import PrefillRank
from kvbaton.prefill_worker.sender import Mark
from kvbaton.protocol.messages import Grant
from kvbaton.protocol.transfer import DecodeParams
from tests.engines import until
from tests.kv_transfer.caches import Paged, planes, rows
from tests.protocol.world import descriptor, prompt

HOST = "127.0.0.1"
SMALL = Slots(count=4, size=128 << 10)
PEER = f"""
import sys
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.transport import Transport

transport = Transport("{HOST}", "tcp", {SMALL})
transport.buffer.slots[0].fill_(int(sys.argv[1]))
print(transport.segment, transport.buffer.address, flush=True)
sys.stdin.read()
"""


def final_outcome(transport, handle):
    return until(lambda: [done] if (done := transport.outcome(handle)) is not None else None, "the read")[0]


@contextlib.contextmanager
def peer(value, **env):
    """(a process whose first slot is full of `value`, its segment, that slot's address)."""
    argv, pipe = [sys.executable, "-c", PEER, str(value)], subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=os.environ | env) as process:
        try:
            segment, address = process.stdout.readline().decode().split()
            yield process, segment, int(address)
        finally:
            process.kill()


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def test_a_frozen_peer_keeps_only_its_own_reads_pending_and_they_fail_once_it_is_dead():
    transport = Transport(HOST, "tcp", SMALL)
    buffer = transport.buffer
    assert buffer.address % (2 << 20) == 0
    with peer(7) as (process, segment, address):
        freeze(process)
        name = transport.peers.name(segment, "boot")
        own = transport.peers.name(transport.segment, "boot").result(30)
        assert final_outcome(transport, transport.start_read(own, buffer.address, 1, 1000))
        assert not name.done()

        process.send_signal(signal.SIGCONT)
        assert final_outcome(transport, transport.start_read(name.result(30), address, 0, 1000))
        assert buffer.slots[0].sum() == 7 * 1000

        freeze(process)
        handle = transport.start_read(segment, address, 1, 1000)
        time.sleep(0.2)
        assert transport.outcome(handle) is None
    assert final_outcome(transport, handle) is False
    assert transport.peers.name(segment, "another boot").result(30) is None


@pytest.mark.slow
def test_a_peer_that_gets_a_dead_ones_port_is_read_at_its_own_addresses():
    transport = Transport(HOST, "tcp", SMALL)
    ports = {"MC_MIN_RPC_PORT": "18100", "MC_MAX_RPC_PORT": "18101"}  # its segment's is either, by chance

    def read(value, wanted=None):
        # Mooncake cannot start for the minute in which the kernel keeps a dead process's connections.
        with contextlib.suppress(ValueError), peer(value, **ports) as (_, segment, address):
            if wanted in (None, segment):
                name = transport.peers.name(segment, f"boot {value}").result(30)
                # Its data port is the same too, so the first read may take a pooled connection that is dead.
                assert any(
                    final_outcome(transport, transport.start_read(name, address, 0, 1000)) for _ in "12"
                )
                assert transport.buffer.slots[0].sum() == value * 1000
                return segment
        return None

    first = until(lambda: read(7), "a peer", 120)
    until(lambda: read(9, first), "another on the same port", 240)


def test_rdma_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    with pytest.raises(KvbatonError, match="no RDMA device"):
        Transport(HOST, "rdma", SMALL)


@pytest.mark.parametrize(
    ("wanted", "nics", "fell_back"), [("auto", 0, False), ("auto", 1, True), ("tcp", 1, False)]
)
def test_tcp_is_a_fall_back_only_if_unasked_beside_an_rdma_nic(
    monkeypatch, tmp_path, wanted, nics, fell_back
):
    for number in range(nics):
        (tmp_path / f"mlx5_{number}").mkdir()
    monkeypatch.setenv("MC_FORCE_TCP", "1")  # so that it is restored
    monkeypatch.delenv("MC_FORCE_TCP")
    monkeypatch.setattr("kvbaton.kv_transfer.transport._RDMA_NICS", tmp_path)
    monkeypatch.setattr(Transport, "_has_nic", lambda _: False)
    opened = Transport(HOST, wanted, SMALL)
    assert (opened.name, opened.fell_back) == ("tcp", fell_back)


def test_an_address_of_another_machine_is_refused():
    with pytest.raises(KvbatonError, match=r"cannot listen on 192\.0\.2\.1"):
        Sockets("192.0.2.1")


@pytest.mark.parametrize("tokens", [300, 3000])
def test_a_cache_many_times_the_unified_buffer_passes_through_it(tokens):
    """Three ranks to two, from one CPU layout and block size to another."""
    model, transfer = planes(6, dtype=torch.bfloat16), uuid.uuid4().hex
    values = rows(model, tokens)
    sources = [Paged(Shard(model, rank, 3), tokens, 128, "amx").fill(values) for rank in range(3)]
    targets = [Paged(Shard(model, rank, 2), tokens, 32, "vec") for rank in range(2)]
    senders = [PrefillRank(source.cache, HOST, "tcp", SMALL, Timing()) for source in sources]
    receivers = [DecodeRank(target.cache, HOST, "tcp", SMALL, Timing()) for target in targets]
    grant = Grant(transfer, tuple(rank.address for rank in senders))
    scheduler = Node(Leases(descriptor("prefill", "boot"), grant, Timing()), Sockets(HOST))
    params = DecodeParams(transfer, scheduler.address, "boot", "none")

    with contextlib.ExitStack() as stack:
        for node in (scheduler, *senders, *receivers):
            node.start()
            stack.callback(node.close)
        with scheduler.locked() as leases:
            leases.offer(transfer, prompt("any"))
        for rank, target in zip(receivers, targets, strict=True):
            with rank.locked() as receiver:
                load = Load("request", params, "decode", grant, [target.blocks], 0, tokens - 1, tokens)
                receiver.begin(load, time.monotonic())
        for rank, source in zip(senders, sources, strict=True):
            with rank.locked(wake=True) as sender:
                sender.advance(transfer, Mark([source.blocks], tokens, tokens), time.monotonic())
        assert [rank.endings.get(timeout=30).failure for rank in receivers] == [None, None]

    held = torch.cat([target.read() for target in targets], dim=2)
    assert torch.equal(held[:, : tokens - 1], values[:, :-1])
    assert not held[:, tokens - 1 :].any()
