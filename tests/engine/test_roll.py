"""The roll call of an engine's data-parallel ranks, over real sockets."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from kvbaton.engine.roll import call_roll
from kvbaton.errors import KvbatonError
from kvbaton.protocol import messages
from kvbaton.protocol.descriptor import Compatibility, Descriptor
from kvbaton.protocol.routes import deployment_secret

pytestmark = pytest.mark.timeout(60)


def member(rank, weights="w", length=4096):
    compatibility = Compatibility(1, "tiny", "geometry", "settings", weights)
    rest = (True, f"node-{rank}", 1, "tcp", "cpu", "float32", 128, length, 1000)
    return Descriptor("prefill", f"boot-{rank}", compatibility, (f"tcp://192.0.2.{rank}:15000",), *rest)


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"tcp://127.0.0.1:{free.getsockname()[1]}"


@pytest.fixture
def send(address):
    """Sends one enrolment, and waits for no answer."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.connect(address)
        yield lambda rank, own, secret: dealer.send(messages.encode(messages.Enrol("", rank, own), secret))


def test_all_ranks_learn_the_same_worker_whichever_comes_first(address):
    with ThreadPoolExecutor(3) as threads:
        calls = []
        for rank in (2, 0, 1):
            calls.append(threads.submit(call_roll, address, rank, 3, member(rank, length=4096 - rank)))
            time.sleep(0.05)
    (whole,) = {call.result() for call in calls}
    assert whole.endpoints == tuple(f"tcp://192.0.2.{rank}:15000" for rank in range(3))
    assert (whole.boot_id, whole.max_model_len) == ("boot-0", 4094)


def test_a_node_with_other_weights_stops_the_engine_and_is_named(address, send):
    send(1, member(1, weights="stale"), deployment_secret())
    with pytest.raises(KvbatonError, match=r"weights differs .* 'stale' on rank 1 \(node-1\)"):
        call_roll(address, 0, 2, member(0))


def test_only_a_rank_of_this_engine_is_enrolled(address, send):
    send(1, member(7), b"another deployment's secret")
    send(2, member(8), deployment_secret())
    send(1, member(1), deployment_secret())
    assert call_roll(address, 0, 2, member(0)).endpoints[1:] == member(1).endpoints


def test_a_port_in_use_is_named(address):
    taken = socket.create_server(("127.0.0.1", int(address.rpartition(":")[2])))
    with taken, pytest.raises(KvbatonError, match=f"cannot listen on {address}"):
        call_roll(address, 0, 2, member(0))
