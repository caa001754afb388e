"""The parts of the export of hidden states, on vLLM's own cache write but with no engine."""

import os
import resource
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvbaton.engine import patches
from kvbaton.errors import KvbatonError
from kvbaton.kv_transfer.machine import Timing
from kvbaton.prefill_worker.hidden_states import cache, folder
from kvbaton.prefill_worker.hidden_states.exporter import Exporter
from kvbaton.prefill_worker.hidden_states.extraction import Extraction, extraction_of
from kvbaton.prefill_worker.hidden_states.orders import Order
from kvbaton.protocol.messages import Release
from tests.engines import until

BLOCKS, BLOCK, WIDTH = 6, 4, 8


def config(layers, method="extract_hidden_states", folder="/states", stages=1, fast=False):
    draft = SimpleNamespace(hf_config=SimpleNamespace(eagle_aux_hidden_state_layer_ids=layers))
    return SimpleNamespace(
        speculative_config=SimpleNamespace(method=method, draft_model_config=draft),
        kv_transfer_config=SimpleNamespace(get_from_extra_config=lambda name, default: folder),
        model_config=SimpleNamespace(get_total_num_hidden_layers=lambda: 30),
        parallel_config=SimpleNamespace(pipeline_parallel_size=stages),
        cache_config=SimpleNamespace(kv_sharing_fast_prefill=fast),
    )


def test_layers_run_from_the_embeddings_to_the_last_output():
    assert extraction_of(config([30, 0])).layers == (0, 30)
    assert extraction_of(config([], "ngram", None)) is None


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        (config([2, 31, -1]), r"\[31, -1\] are out of range: this model's run from 0 .* to 30"),
        (config([2, 2]), "repeat"),
        (config([2], folder=None), "only one"),
        (config([2], stages=2), "pipeline parallelism"),
        (config([2], fast=True), "--kv-sharing-fast-prefill"),
    ],
)
def test_what_would_give_wrong_states_is_refused(wanted, cause):
    with pytest.raises(KvbatonError, match=cause):
        extraction_of(wanted)


@pytest.mark.parametrize("warms_up", [True, False])
@pytest.mark.parametrize("kept", [[0, 1], [0], [0, 0], []])
def test_a_model_that_drops_states_once_compiled_is_refused_at_start(kept, warms_up):
    class Model(torch.nn.Module):
        def forward(self, x):
            states = [x + 1, x + 2]
            if torch.compiler.is_compiling():
                states = [states[index] for index in kept]
            return (x * 2, states) if states else x * 2

    class Worker:
        def get_model(self):
            return model

        def compile_or_warm_up_model(self):
            if warms_up:
                self.execute_dummy_batch()
            return "times"

        def execute_dummy_batch(self):
            model(torch.ones(2, WIDTH))

    torch.compiler.reset()
    model = Model()
    model.compile(backend="eager")
    patches.watch_warm_up(Worker, Extraction((2, 15), "").check_outputs)
    if kept == [0, 1]:
        assert Worker().compile_or_warm_up_model() == "times"
    else:
        with pytest.raises(KvbatonError, match=rf"gives {len(set(kept))} of the 2 hidden states \[2, 15\]"):
            Worker().compile_or_warm_up_model()
    assert Model.__call__ is torch.nn.Module.__call__


def written(layers, *, tokens_first=False, padding=0, parts=1):
    """(the proved cache, the write of a forward pass). It is full of NaN."""
    from vllm.model_executor.models.extract_hidden_states import basic_cache

    size = BLOCK // parts
    shape = (size, layers, WIDTH) if tokens_first else (layers, size, WIDTH)
    pages = torch.full((BLOCKS * parts, layers * size * WIDTH + padding), torch.nan, dtype=torch.bfloat16)
    tensor = pages[:, : layers * size * WIDTH].unflatten(1, shape)

    def write(rows, slots):
        if tokens_first:
            tensor[slots // size, slots % size] = rows
        else:
            basic_cache(rows, tensor, slots)

    return cache.prove(tensor, BLOCK, (layers, WIDTH), write), write


def stored(write, layers=3):
    """(the blocks of a prompt that ends inside one, its rows)."""
    blocks, rows = np.array([4, 1, 3]), torch.randn(10, layers, WIDTH).bfloat16()
    write(rows, torch.tensor([blocks[token // BLOCK] * BLOCK + token % BLOCK for token in range(10)]))
    return blocks, rows


@pytest.mark.parametrize("layers", [1, 3, BLOCK])  # at the last, the two orders have one shape
@pytest.mark.parametrize("layout", [{}, {"tokens_first": True}, {"padding": 24}, {"parts": 2}], ids=str)
def test_a_prompts_rows_come_back_from_each_layout(layers, layout, monkeypatch):
    monkeypatch.setattr(cache, "_SLICE_BYTES", 150)
    states, write = written(layers, **layout)
    blocks, rows = stored(write, layers)
    assert states.read(blocks, len(rows)).equal(rows)


def test_an_unknown_layout_is_refused():
    tensor = torch.zeros(BLOCKS, 3, BLOCK, WIDTH)

    def write(rows, slots):
        tensor.view(-1, 3, WIDTH)[slots] = rows

    with pytest.raises(KvbatonError, match="does not have a layout"):
        cache.prove(tensor, BLOCK, (3, WIDTH), write)


@pytest.mark.parametrize(
    ("start", "page", "is_private"),
    [(0, 128, True), (BLOCKS * 128, 64, True), (0, 64, False), (128, 128, False), (96, 128, False)],
)
def test_states_may_share_pages_with_recurrent_state_but_no_others_blocks(start, page, is_private):
    memory = torch.zeros(2 * BLOCKS * 128, dtype=torch.uint8)
    conv, recurrent = memory[: BLOCKS * 128].view(torch.float32).view(BLOCKS, -1).split([8, 24], dim=1)
    states = memory[start:].view(torch.bfloat16).as_strided((BLOCKS, 2, 4, 4), (page // 2, 16, 4, 1))
    caches = {"states": states, "linear": [conv, recurrent]}
    if is_private:
        cache.check_private("states", caches, BLOCKS)
    else:
        with pytest.raises(KvbatonError, match="overlays that of linear"):
            cache.check_private("states", caches, BLOCKS)


def files(home):
    return sorted(path.name for path in home.rglob("*") if path.is_file())


def test_a_folder_that_cannot_be_written_is_refused_at_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KvbatonError, match=f"cannot be written to {tmp_path}/file/states"):
        folder.prepare(tmp_path / "file" / "states")


def test_a_start_clears_what_was_left_half_written_long_ago(tmp_path):
    (tmp_path / ".partial").mkdir()
    for name in (".partial/old", ".partial/anothers", "kept.safetensors"):
        (tmp_path / name).touch()
    for name in (".partial/old", "kept.safetensors"):
        os.utime(tmp_path / name, (0, 0))
    folder.prepare(tmp_path)
    assert files(tmp_path) == ["anothers", "kept.safetensors"]


def test_a_write_that_runs_out_of_room_leaves_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, limits[1]))
    try:
        with pytest.raises(folder.WRITE_ERRORS):
            folder.write(tmp_path, "large", {"rows": torch.zeros(4 << 20)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not files(tmp_path)


class Export:
    """One, on a real exporter whose device and disk go on when a test lets them."""

    def __init__(self, home, monkeypatch):
        states, write = written(3)
        self.blocks, self.rows = stored(write)
        self.exporter = Exporter(Extraction((0, 1, 2), home), states, "127.0.0.1", Timing())
        self.device, self.disk, self.writing = threading.Event(), threading.Event(), threading.Event()
        save = folder.save_file

        def slowly(*args):
            save(*args)
            self.writing.set()
            self.disk.wait(30)

        monkeypatch.setattr(folder, "save_file", slowly)
        self.exporter.start()

    def begin(self):
        order = Order("id", "request", self.blocks, len(self.rows), np.arange(len(self.rows)))
        self.exporter.begin([order], lambda: SimpleNamespace(synchronize=lambda: self.device.wait(30)))

    def receipt(self):
        with self.exporter.locked() as ledger:
            return ledger.report("id").receipt

    def discard(self):
        with self.exporter.locked(wake=True) as ledger:
            ledger.receive("", Release("id", "nobody wants them"), 0)

    def expire(self):
        with self.exporter.locked() as ledger:
            ledger.tick(float("inf"))

    def go_on(self):
        self.device.set()
        self.disk.set()


@pytest.fixture
def export(tmp_path, monkeypatch):
    export = Export(tmp_path, monkeypatch)
    yield export
    export.go_on()
    export.exporter.close()


def test_a_file_is_reported_and_its_blocks_let_go_only_once_it_is_whole(export, tmp_path):
    export.begin()
    assert not export.writing.wait(0.1), "the device has not finished the prompt"
    export.device.set()
    assert export.writing.wait(30)
    assert export.exporter.reading() == {"request"}
    assert export.receipt() is None
    assert not list(tmp_path.glob("*.safetensors"))
    export.disk.set()
    assert until(export.receipt, "the file").failure is None
    assert not export.exporter.reading()
    assert load_file(tmp_path / "id.safetensors")["hidden_states"].equal(export.rows)


@pytest.mark.parametrize("moment", range(4), ids=["unknown", "computing", "writing", "written"])
def test_a_discard_at_any_moment_leaves_no_file(export, tmp_path, moment):
    stages = [
        export.begin,
        lambda: (export.device.set(), export.writing.wait(30)),
        lambda: (export.disk.set(), until(export.receipt, "the file")),
    ]
    for stage in stages[:moment]:
        stage()
    export.discard()
    if not moment:
        export.begin()
    assert not export.exporter.reading()
    assert "nobody wants them" in export.receipt().failure
    export.go_on()
    assert export.writing.wait(0.2) == (moment > 1)
    until(lambda: not files(tmp_path), "an empty folder", 5)


def test_a_disk_that_hangs_gives_up_the_blocks_and_its_late_file(export, tmp_path):
    export.begin()
    export.device.set()
    assert export.writing.wait(30)
    export.expire()
    assert not export.exporter.reading()
    assert "within 300 s" in export.receipt().failure
    export.go_on()
    until(lambda: not files(tmp_path), "an empty folder", 5)
