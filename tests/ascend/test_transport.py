"""What a rank on an NPU asks of Mooncake. Its build for NPUs needs CANN, so it is stood in for."""

import sys
import threading
import types
from unittest import mock

import pytest
import torch

from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer import transport
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.rank import Rank
from kvbaton.prefill_worker.leases import Leases
from kvbaton.protocol.messages import Grant
from tests.ascend import device
from tests.protocol.world import descriptor

NPU, HOST, SLOTS = torch.device("npu", 3), "127.0.0.1", Slots(2, 1 << 20)


class Allocations(torch.overrides.TorchFunctionMode):
    """Notes where zeros are asked for, and makes them on the host."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.zeros:
            self.places.append((kwargs.pop("device"), kwargs.pop("pin_memory")))
        return function(*args, **(kwargs or {}))


@pytest.fixture
def mooncake(monkeypatch):
    """Has the methods of the real engine, and is Mooncake 0.3.13 for NPUs unless a test says otherwise."""
    from mooncake.engine import TransferEngine

    engine = mock.Mock(spec=TransferEngine)
    engine.initialize.return_value = engine.register_memory.return_value = 0
    engine.get_rpc_port.return_value = 1
    monkeypatch.setitem(sys.modules, "mooncake.engine", types.SimpleNamespace(TransferEngine=lambda: engine))
    monkeypatch.setattr(transport, "_built_for_npus", lambda: True)
    monkeypatch.setattr(transport, "_npu_release", lambda: (0, 3, 13))
    with mock.patch.dict("os.environ") as env:
        env.pop("MC_FORCE_TCP", None)
        yield engine


@pytest.mark.parametrize(
    ("wanted", "name", "place"),
    [
        ("auto", "ascend", (NPU, False)),
        ("rdma", "ascend", (NPU, False)),
        ("tcp", "tcp", (torch.device("cpu"), True)),
    ],
)
def test_the_buffer_lies_where_the_transport_reaches(mooncake, wanted, name, place):
    with Allocations() as seen:
        opened = transport.Transport(HOST, wanted, SLOTS, NPU)
    assert (opened.name, mooncake.initialize.call_args.args[2], seen.places) == (name, name, [place])
    mooncake.register_memory.assert_called_once_with(opened.buffer.address, 2 << 20)
    assert name == "tcp" or opened.buffer.address % (2 << 20) == 0


def test_tcp_is_refused_where_mooncake_would_ignore_it(mooncake, monkeypatch):
    monkeypatch.setattr(transport, "_npu_release", lambda: (0, 3, 11, 1))
    with pytest.raises(KvbatonError, match=r"mooncake-transfer-engine-npu>=0\.3\.12"):
        transport.Transport(HOST, "tcp", SLOTS, NPU)


def test_the_real_build_for_cpus_is_refused_before_it_is_given_an_npus_memory(monkeypatch):
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    with pytest.raises(KvbatonError, match="cannot reach an NPU's memory"):
        transport.Transport(HOST, "auto", SLOTS, NPU)


def test_the_device_is_selected_before_mooncake_starts_and_before_the_ranks_thread_works(mooncake):
    selected, worked = [], threading.Event()
    mooncake.initialize.side_effect = lambda *args: selected.append(device.selected())

    class Working(Rank):
        def work(self):
            selected.append(device.selected())
            worked.set()
            return 1.0

    cache = mock.Mock(pages=[mock.Mock(**{"view.device": NPU})])
    device.set_device(None)
    with Allocations():
        rank = Working(
            Leases(descriptor("prefill", "boot"), Grant("", ()), Timing()), cache, SLOTS, HOST, "auto"
        )
    rank.start()
    assert worked.wait(30)
    rank.close()
    assert selected[:2] == [NPU, NPU]
