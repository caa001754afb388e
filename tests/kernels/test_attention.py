"""Attention over an int8 cache, against torch's own over the same values as floats."""

import dataclasses
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.kernels.attention import Batch, C8Attention, layer
from kvbaton.kernels.reference import quantize, read_rows
from kvbaton.kernels.wire import FLOATS, Lines, Pages
from kvbaton.kv_transfer.layout import CHANNEL_MAJOR, TOKEN_MAJOR


@dataclasses.dataclass
class Step:
    """Sequences whose every token has been written, in scattered blocks of a cache full of other bytes."""

    lengths: tuple[int, ...] = (70, 33)
    queries: tuple[int, ...] = (1, 1)
    dtype: torch.dtype = torch.float32
    heads: int = 2
    group: int = 3
    width: int = 32
    size: int = 32
    sharpness: float = 1.0

    def __post_init__(self):
        torch.manual_seed(0)
        each = -(-max(self.lengths) // self.size)
        table = torch.randperm(len(self.lengths) * each + 1)[1:].view(-1, each).int()
        starts = torch.tensor([0, *self.queries]).cumsum(0).int()
        self.batch = Batch(starts, torch.tensor(self.lengths).int(), table)
        # Blocks lie further apart than their size, and tokens are slices of one projection, as in vLLM.
        shape = (table.numel() + 1, self.heads + 1, self.size, 2 * self.width)
        self.cache = torch.randint(-128, 128, shape, dtype=torch.int8)[:, 1:]
        spread = torch.randn(2, self.heads, self.width).exp()
        self.inverses = (127 / (2.5 * spread)).to(self.dtype)
        self.rows = (torch.randn(sum(self.lengths), 2, self.heads, self.width) * spread).to(self.dtype)
        self.slots = torch.cat(
            [
                (blocks[:, None].long() * self.size + torch.arange(self.size)).flatten()[:length]
                for blocks, length in zip(table, self.lengths, strict=True)
            ]
        )
        query = torch.randn(sum(self.queries), self.heads * self.group + 1, self.width) * self.sharpness
        self.query = query.to(self.dtype)[:, 1:]
        self.attention = C8Attention(self.inverses, self.group, self.width**-0.5)
        self.write()

    def write(self):
        self.attention.write(self.cache, self.rows[:, 0], self.rows[:, 1], self.slots)

    def attend(self):
        output = torch.empty_like(self.query, memory_format=torch.contiguous_format)
        self.attention.attend(self.cache, self.query, self.batch, output)
        return output

    def stored(self):
        """[token, K or V, head, channel], read as a hand-over reads it."""
        halves = self.cache.view(*self.cache.shape[:2], 2, -1).unbind(2)
        layouts = zip((CHANNEL_MAJOR, TOKEN_MAJOR), halves, Lines, strict=True)
        planes = [Pages(layout.view(half, self.size), lines) for layout, half, lines in layouts]
        tables = zip(self.batch.table.numpy().astype(np.int64), self.lengths, strict=True)
        return torch.cat(
            [
                torch.stack([read_rows(pages, blocks, 0, self.heads, 0, length) for pages in planes], 1)
                for blocks, length in tables
            ]
        )

    def expected(self):
        cached = (quantize(self.rows, self.inverses) / self.inverses.double()).split(self.lengths)
        outputs = []
        for query, rows in zip(self.query.double().split(self.queries), cached, strict=True):
            seen = torch.ones(len(query), len(rows), dtype=torch.bool).tril(len(rows) - len(query))
            output = torch.nn.functional.scaled_dot_product_attention(
                query.transpose(0, 1), *rows.permute(1, 2, 0, 3), seen, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)

    def check(self):
        """Errors are counted in V's steps, beyond the rounding of the output."""
        steps = self.inverses[1].double().repeat_interleave(self.group, 0)
        output, expected = self.attend().double() * steps, self.expected() * steps
        torch.testing.assert_close(output, expected, rtol=torch.finfo(self.dtype).eps, atol=0.01)


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@st.composite
def steps(draw):
    lengths = draw(st.lists(st.integers(1, 300), min_size=1, max_size=3))
    return {
        "lengths": lengths,
        "queries": [min(length, draw(st.sampled_from([1, 1, 2, 9, 70]))) for length in lengths],
        "dtype": draw(st.sampled_from(FLOATS)),
        "heads": draw(st.integers(1, 3)),
        "group": draw(st.sampled_from([1, 2, 3, 4, 7, 32])),
        "width": draw(st.sampled_from([32, 64, 80, 128])),
        "size": draw(st.sampled_from([16, 32, 96, 128])),
    }


@settings(max_examples=60)
@given(steps(), st.sampled_from([1, 3]), st.sampled_from([64, 256]))
def test_any_step_gives_plain_attention_over_the_quantized_values(shape, threads, registers):
    torch.set_num_threads(threads)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer, "_REGISTERS", registers)  # the loops of AVX2 and Arm, and those of AVX-512
        Step(**shape).check()


@pytest.mark.parametrize("threads", [1, 4])
def test_scores_far_apart_neither_overflow_nor_vanish(threads):
    torch.set_num_threads(threads)
    Step(lengths=(900, 5), queries=(2, 1), sharpness=30).check()


@pytest.mark.parametrize("dtype", FLOATS)
def test_writes_round_as_the_reference_does_and_count_what_they_clip(dtype):
    torch.set_num_threads(2)
    step = Step(dtype=dtype, width=80)
    assert torch.equal(step.stored(), quantize(step.rows, step.inverses))
    rounded = (step.rows * step.inverses).round()
    clipped = int(((rounded < -128) | (rounded > 127)).sum())
    assert step.attention.clipped == clipped > 100
    step.write()
    assert step.attention.clipped == 2 * clipped


def test_a_write_touches_only_its_own_rows_and_none_for_padding():
    step = Step()
    before, whole = step.stored(), step.cache.clone()
    step.slots = torch.tensor([-1, step.slots[40], -1])
    step.write()
    before[40] = quantize(step.rows[1], step.inverses)
    assert torch.equal(step.stored(), before)
    assert (step.cache != whole).sum() <= before[40].numel()


def test_a_query_that_is_not_a_number_spoils_its_own_output_only():
    step = Step()
    step.query[1, 4, 7] = torch.nan
    spoiled = step.attend().isnan()
    assert spoiled[1, 4].all()
    assert spoiled.sum() == step.width


def test_a_slot_or_block_outside_the_cache_is_refused():
    step = Step()
    step.slots[3] = len(step.cache) * step.size
    with pytest.raises(ValueError, match="leads outside the cache's 7 blocks"):
        step.write()
    for block in (7, -1):
        step.batch.table[0, 2] = block
        with pytest.raises(ValueError, match="leads outside"):
            step.attend()
    step = Step()
    step.batch.lengths[1] = 97
    with pytest.raises(ValueError, match="leads outside"):
        step.attend()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("query", lambda query: query.half()),
        ("query", lambda query: query[:1]),
        ("cache", lambda cache: cache[:, :1]),
        ("cache", lambda cache: cache[:, :, :24]),
        ("batch", lambda batch: batch._replace(table=batch.table.long())),
    ],
)
def test_tensors_of_another_dtype_or_shape_are_refused(name, change):
    step = Step()
    setattr(step, name, change(getattr(step, name)))
    with pytest.raises(ValueError, match=r"attention wants|multiples of 16"):
        step.attend()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is x86's")
def test_the_same_tests_pass_when_compiled_for_avx2_alone(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", __file__]
    environment = os.environ | avx2 | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
