"""Plan, frames, codec and the tuned kernels together, from one set of caches to another."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.kernels.wire import GROUP, Lines
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.frames import cut
from kvbaton.kv_transfer.plan import plan
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece
from tests.kv_transfer.caches import WIDTH, Paged, planes, rows

ONE_GROUP = 6 * GROUP * WIDTH * 4
lengths = st.integers(2, 420) | st.sampled_from([4, 5, 15, 16, 17, 128, 129, 143, 144, 256, 257])
setups = st.fixed_dictionaries(
    {
        "tps": st.tuples(*[st.sampled_from([1, 2, 3, 6, 12])] * 2),
        "block_sizes": st.tuples(*[st.sampled_from([32, 96, 128, 256])] * 2),
        "chunk": st.integers(30, 500),
        "budget": st.integers(ONE_GROUP, 8 * ONE_GROUP),
    }
)


def carry(values, name, start=0, tps=(1, 1), block_sizes=(128, 128), chunk=10**6, budget=1 << 22):
    """What decode holds of tokens [start, the last), as [plane, token, head, channel].

    Prefill's rows are NaN until their chunk is computed, so a frame that leaves early spoils the result.
    """
    model, length = planes(6, dtype=values.dtype), values.shape[1]
    wanted = Format(name, tuple(plane.dtype for plane in model), length)
    sources = [Paged(Shard(model, rank, tps[0]), length, block_sizes[0]) for rank in range(tps[0])]
    targets = [Paged(Shard(model, rank, tps[1]), length, block_sizes[1]) for rank in range(tps[1])]
    streams = [
        [sources[rank], target, pieces]
        for target in targets
        for rank, pieces in plan(target.cache.shard, tps[0], start, length - 1).items()
    ]
    wire = torch.empty(budget, dtype=torch.uint8)
    for ready in (*range(chunk, length, chunk), length):
        computed = values.clone()
        computed[:, ready:] = float("nan")
        for source in sources:
            source.fill(computed)
        for stream in streams:
            source, target, _ = stream
            sendable = [codec.sendable(plane, ready, length) for plane in model]
            while (frame := cut(source.cache.shard, stream[2], wanted, sendable, budget)).size:
                assert source.cache.kernels.pack(frame.runs, source.blocks, wire)
                runs, size = codec.runs(target.cache.shard, frame.pieces, wanted)
                assert size == frame.size <= budget
                target.cache.kernels.unpack(runs, target.blocks, wire)
                stream[2] = frame.rest
    assert not any(rest for _, _, rest in streams)
    held = torch.cat([target.read() for target in targets[:: max(1, tps[1] // 6)]], dim=2)
    assert held[:, :start].isnan().all()
    assert held[:, length - 1 :].isnan().all()
    return held[:, start : length - 1]


@settings(max_examples=40)
@given(lengths, setups, st.sampled_from([torch.float32, torch.bfloat16]))
def test_none_is_exact_for_any_sizes_blocks_chunks_and_frames(length, setup, dtype):
    values = rows(planes(6, dtype=dtype), length)
    assert torch.equal(carry(values, "none", **setup), values[:, :-1])


@settings(max_examples=40)
@given(lengths, setups, st.data())
def test_c8_gives_the_same_values_however_the_prompt_is_split_or_cached(length, setup, data):
    values, start = rows(planes(6), length), data.draw(st.integers(0, length - 2))
    assert torch.equal(carry(values, "c8", start, **setup), carry(values, "c8")[:, start:])


@settings(max_examples=25)
@given(lengths)
def test_c8_changes_every_token_but_the_first_four_and_a_short_last_group(length):
    values = rows(planes(6), length)
    changed = (carry(values, "c8") != values[:, :-1]).any(3).any(2)
    short_group = length - length % GROUP if length % GROUP < 16 else length
    expected = torch.tensor([4 <= token < short_group for token in range(length - 1)])
    assert torch.equal(changed, expected.expand_as(changed))


def test_a_huge_key_channel_costs_the_others_nothing():
    values = rows(planes(6), 384)
    error = (carry(values, "c8") - values[:, :-1]).abs()
    assert error[0::2, ..., 4:].max() < 0.02 < error[0::2, ..., 3].max()


def test_bytes_on_the_wire_for_2048_tokens():
    for dtype, raw_bytes, ratio in ((1, 2, 0.534), (0, 4, 0.268)):
        shard = Shard(tuple(Plane("layer", lines.name, 3, 64, lines, dtype) for lines in Lines), 0, 1)
        pieces = [Piece(plane, 0, 3, 0, 2047) for plane in (0, 1)]
        size = codec.runs(shard, pieces, Format("c8", (dtype, dtype), 2048))[1]
        assert ratio - 0.003 < size / (2 * 3 * 2047 * 64 * raw_bytes) < ratio
