"""An accelerator runs a step long after the engine has queued it, and no rank may touch its rows before."""

import contextlib
import threading
import uuid

import pytest
import torch

from kvbaton.decode_worker.load import Load
from kvbaton.decode_worker.rank import DecodeRank
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.node import Node
from kvbaton.kv_transfer.planes import Shard
from kvbaton.kv_transfer.sockets import Sockets
from kvbaton.prefill_worker.leases import Leases
from kvbaton.prefill_worker.rank import PrefillRank
from kvbaton.prefill_worker.sender import Mark
from kvbaton.protocol.messages import Grant, Refusal
from kvbaton.protocol.transfer import DecodeParams
from tests.engines import until
from tests.kv_transfer.caches import Paged, planes, rows
from tests.protocol.world import descriptor, prompt

HOST, TOKENS = "127.0.0.1", 100
MODEL = planes(2)


class Step(threading.Event):
    """A fence that the test passes by hand."""

    asked = 0

    def query(self):
        self.asked += 1
        return self.is_set()

    def hold(self):
        """Give a rank that ignores it the time to do so."""
        until(lambda: self.asked > 20, "the rank to look at the fence")


class Pair:
    def __init__(self, stack):
        self.source, self.target = (Paged(Shard(MODEL, 0, 1), TOKENS) for _ in range(2))
        options = (HOST, "tcp", Slots(4, 1 << 20), Timing())
        self.prefill, self.decode = (
            PrefillRank(self.source.cache, *options),
            DecodeRank(self.target.cache, *options),
        )
        self.scheduler = Node(
            Leases(descriptor("prefill", "boot"), Grant("", (self.prefill.address,)), Timing()), Sockets(HOST)
        )
        for node in (self.prefill, self.decode, self.scheduler):
            node.start()
            stack.callback(node.close)
        self.transfer = uuid.uuid4().hex
        with self.scheduler.locked() as leases:
            leases.offer(self.transfer, prompt("any"))

    def compute(self, transfer=None):
        step = Step()
        self.source.cache.kernels.fence = lambda: step
        self.prefill.advance({transfer or self.transfer: Mark([self.source.blocks], TOKENS, TOKENS)})
        return step

    def load(self):
        step, params = Step(), DecodeParams(self.transfer, self.scheduler.address, "boot", "none")
        self.target.cache.kernels.fence = lambda: step
        grant = Grant(self.transfer, (self.prefill.address,))
        self.decode.begin(
            [Load("request", params, "decode", grant, [self.target.blocks], 0, TOKENS - 1, TOKENS)]
        )
        return step

    def assert_arrives(self):
        assert self.decode.endings.get(timeout=30).failure is None
        assert torch.equal(self.target.read()[:, : TOKENS - 1], rows(MODEL, TOKENS)[:, :-1])


@pytest.fixture
def pair():
    with contextlib.ExitStack() as stack:
        yield Pair(stack)


def test_prefill_packs_a_step_once_it_has_run_and_does_not_wait_for_the_next(pair):
    step = pair.compute()
    pair.compute("a later request, which never finishes")
    pair.load().set()
    step.hold()
    pair.source.fill(rows(MODEL, TOKENS))
    step.set()
    pair.assert_arrives()


def test_an_offer_that_ends_while_its_step_runs_leaves_nothing_open(pair):
    step = pair.compute()
    pair.prefill.end([Refusal(pair.transfer, "aborted")])
    pair.compute("the next").set()
    step.set()

    def transfers():
        with pair.prefill.locked() as sender:
            return sender.report("").figures["transfers_open"]

    assert until(transfers, "the next mark") == 1


def test_decode_fetches_at_once_and_writes_only_after_the_blocks_last_owner(pair):
    pair.source.fill(rows(MODEL, TOKENS))
    pair.compute().set()
    step = pair.load()
    step.hold()
    assert pair.target.read().isnan().all()
    step.set()
    pair.assert_arrives()


def test_a_failed_load_is_cleared_and_reported_only_after_the_blocks_last_owner(pair):
    step = pair.load()
    with pair.decode.locked(wake=True) as receiver:
        receiver.cancel(Refusal(pair.transfer, "aborted"))
    step.hold()
    assert pair.decode.endings.empty()
    assert pair.target.read().isnan().all()
    step.set()
    assert pair.decode.endings.get(timeout=30).failure == "aborted"
    assert not pair.target.read().any()
