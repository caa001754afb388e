"""The `npu` kernels, calling torch_npu's registered schemas. The operators' bodies run on the CPU."""

import collections
import functools
import threading
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvbaton.kernels.npu import NpuKernels
from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kernels.wire import Encoding
from tests.ascend import device, paged  # noqa: F401  (gives more operators their bodies)
from tests.device import test_edges, test_kernels
from tests.device.caches import LAYOUTS, Mirrored, empty, holding, hybrid
from tests.kernels.caches import frame, run, same_bits
from tests.kernels.conftest import _one_thread  # noqa: F401
from tests.kernels.test_refusals import cache  # noqa: F401

BF16 = torch.bfloat16

# All that `make test-device` asks of the kernels on an NPU.
globals().update(
    (name, test_edges.borrowed(test))
    for module in (test_kernels, test_edges)
    for name, test in vars(module).items()
    if name.startswith("test_") and callable(test)
)


@pytest.fixture
def subject():
    return NpuKernels, torch.device("cpu")


@pytest.fixture
def kernels(subject):
    return functools.partial(Mirrored, *subject)


class Launches(TorchDispatchMode):
    """Logs each operator that is more than a view or an allocation, with its stream and tensors."""

    def __init__(self, log=None):
        super().__init__()
        self.log = [] if log is None else log

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            self.log.append((name, device.current_stream(), tensors))
        return operator(*args, **(kwargs or {}))

    def counts(self):
        return collections.Counter(name for name, *_ in self.log)


def prompt(layout, layers, tokens, heads=(0, 4)):
    """Two caches, and a frame between them as the c8 codec makes it."""
    rows = torch.randn(2 * layers, tokens, 4, 64, generator=torch.Generator().manual_seed(0)).to(BF16)
    source, spans = holding(layout, rows), ((0, 4, Encoding.RAW), (4, tokens, Encoding.C8))
    runs = [run(at, *span, heads=heads, dtype=BF16) for at in range(len(rows)) for span in spans]
    return source, empty(layout, BF16, layers, *rows.shape[1:]), *frame(source, runs)


def launches(*args, **options):
    source, target, runs, wire = prompt(*args, **options)
    packer, unpacker = NpuKernels(source.planes), NpuKernels(target.planes)
    with Launches() as seen:
        assert packer.pack(runs, source.blocks, wire)
        unpacker.unpack(runs, target.blocks, wire)
    return seen, (source, target)


@pytest.mark.parametrize("heads", [(0, 4), (1, 3)], ids=str)
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if "cuda" not in name])
def test_planes_move_in_pairs_by_the_paged_operators_and_no_operator_sees_a_cache_with_gaps(layout, heads):
    seen, caches = launches(layout, 3, 200, heads)
    counts, whole_nd = seen.counts(), layout.startswith("nd") and heads == (0, 4)
    assert (counts["npu_gather_pa_kv_cache"], counts["index_select"]) == ((2, 2) if whole_nd else (0, 6))
    assert (counts["npu_scatter_pa_kv_cache"], counts["npu_scatter_nd_update_"]) == (2, 2)
    memories = {one.storage.data_ptr() for one in caches}
    for name, _, tensors in seen.log:
        for tensor in tensors:
            if name.startswith("npu_") or tensor.untyped_storage().data_ptr() in memories:
                assert tensor.is_contiguous(), name


@pytest.mark.parametrize("order", ["SD", "DS"])
def test_no_operator_sees_or_copies_a_state_with_gaps(order):
    shared = hybrid(order, torch.float32, 2, 128, cuts=2)
    shared.storage.zero_()
    whole = [(at, pages.block_size, pages.view.dtype) for at, pages in enumerate(shared.planes)][2:]
    runs, wire = frame(
        shared, [run(at, 0, rows, Encoding.RAW, heads=(0, 2), dtype=kind) for at, rows, kind in whole]
    )
    kernels = NpuKernels(shared.planes)
    with Launches() as seen:
        assert kernels.pack(runs, shared.blocks, wire)
        kernels.unpack(runs, shared.blocks, wire)
    readers = set()
    for name, _, tensors in seen.log:
        for tensor in tensors:
            if tensor.untyped_storage().data_ptr() == shared.storage.data_ptr():
                assert tensor.is_contiguous(), name
                readers.add(name)
    assert readers == {"index_select", "npu_scatter_nd_update_"}


def test_launches_do_not_grow_with_tokens_and_by_one_for_each_plane():
    few, long, deep = (launches("nd-paged", *shape)[0].counts() for shape in ((2, 300), (2, 1500), (6, 300)))
    assert long == few
    assert deep - few == {"npu_gather_pa_kv_cache": 4, "npu_scatter_pa_kv_cache": 4}


def test_clearing_a_long_prompt_holds_little_memory():
    tokens = 20000
    target, expected = (empty("nd", BF16, 2, tokens, 1, 16) for _ in range(2))
    runs, wire = frame(target, [run(plane, 5, tokens, Encoding.ZERO) for plane in range(4)])
    ReferenceKernels(expected.planes).unpack(runs, expected.blocks, wire)
    with Launches() as seen:
        NpuKernels(target.planes).unpack(runs, target.blocks, wire)
    assert same_bits(target.storage, expected.storage)
    sizes = {tensor.untyped_storage().nbytes() for *_, tensors in seen.log for tensor in tensors}
    assert max(sizes - {target.storage.nbytes}) <= 4096 * 16 * 2


@pytest.mark.parametrize("operation", ["pack", "unpack"])
def test_a_new_thread_selects_the_device_queues_on_the_side_stream_and_waits_once(operation):
    source, _, runs, wire = prompt("nd", 2, 200)
    kernels, log = NpuKernels(source.planes), []
    assert kernels.pack(runs, source.blocks, wire)

    class Event(device.Event):
        def synchronize(self):
            log.append(("wait", self.stream, []))

    def work():
        with Launches(log):
            getattr(kernels, operation)(runs, source.blocks, wire)
        log.append(("return", device.current_stream(), []))

    def select(chosen):
        log.append(("select", chosen, []))

    with mock.patch.multiple(torch.npu, Event=Event, set_device=select):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    first, *queued, last = (entry[:2] for entry in log)
    (side,) = {stream for _, stream in queued}
    names = [name for name, _ in queued]
    assert first == ("select", source.storage.device)
    assert side is not device.current_stream()
    assert names.index("wait") == len(names) - 1
    assert not {"_local_scalar_dense", "nonzero", "equal"} & set(names)  # each would make the host wait
    assert last == ("return", device.current_stream())


def test_a_fence_is_an_event_on_the_stream_of_the_thread_that_asks():
    kernels, engines = NpuKernels(prompt("nd", 1, 10)[0].planes), device.Stream()
    with device.stream(engines):
        assert kernels.fence().stream is engines


def test_a_cache_that_was_made_in_inference_mode_can_be_written():
    with torch.inference_mode():
        target = empty("nd", BF16, 1, 10, 1, 16)
    runs, wire = frame(target, [run(0, 0, 10, Encoding.ZERO)])
    NpuKernels(target.planes).unpack(runs, target.blocks, wire)
    assert (target.storage == 0).sum() == 10 * 16
