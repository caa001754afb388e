"""Models that mix every kind of plane, between any TP sizes and pipelines."""

import dataclasses
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.decode_worker.load import Load, unfilled
from kvbaton.decode_worker.receiver import Receiver
from kvbaton.kernels.wire import INT8, Encoding, Lines, Scales
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.groups import Group
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.planes import Plane, Shard, geometry
from kvbaton.prefill_worker.sender import Mark, Sender
from kvbaton.protocol.messages import Commit, Format, Grant, Piece
from kvbaton.protocol.transfer import DecodeParams

BLOCK, WINDOW, WIDTH = 32, 200, 8
GROUPS = (Group(BLOCK), Group(BLOCK, window=WINDOW), Group(4096, states=2))
FULL = Plane("layer", "K", 4, WIDTH, Lines.CHANNEL, 0)
LATENT = dataclasses.replace(FULL, name="latent", heads=1)
SLIDING = dataclasses.replace(FULL, heads=2, window=WINDOW, group=1)
STATE = dataclasses.replace(FULL, name="state", exact=True, rows=3, group=2)
DRAFT = dataclasses.replace(FULL, draft=True)


@st.composite
def engines(draw, model, draft):
    """An engine's shards, in the order of its ranks."""
    planes, ranks = (*model, *[DRAFT] * draft), draw(st.sampled_from([1, 2, 4]))
    stages = (*sorted(draw(st.sets(st.integers(1, len(model) - 1), max_size=2))), len(planes))
    return [
        Shard(planes, rank, ranks, stage, stages) for stage in range(len(stages)) for rank in range(ranks)
    ]


def tables(stop):
    """As vLLM allocates them, with block 0 for those behind a window."""
    full, window = (np.arange(1, -(-stop // BLOCK) + 1) for _ in range(2))
    window[: GROUPS[1].needed(stop).start] = 0
    return full, window, np.array([7])


def receiver(shard, static):
    """With `static`, its full attention is int8, under scales that name their plane."""
    if not static:
        return Receiver(shard, [BLOCK] * len(shard.held), Slots(), Timing())
    planes = [dataclasses.replace(p, dtype=INT8) if p in (FULL, DRAFT) else p for p in shard.planes]
    shard = dataclasses.replace(shard, planes=tuple(planes))
    inverses = [
        torch.full((len(shard.heads(index)), WIDTH), index + 1.0) if planes[index].is_static else None
        for index in shard.held
    ]
    return Receiver(shard, [BLOCK] * len(shard.held), Slots(), Timing(), Scales(tuple(inverses)))


def hand_over(sources, target, load, static):
    """The rows that arrive, as (plane, head, row), and the commit that follows."""
    senders = {str(shard.place): (shard, Sender(shard, Slots(), Timing())) for shard in sources}
    for _, sender in senders.values():
        sender.advance("t", Mark(tables(load.stop), load.prompt_tokens, load.prompt_tokens), 0)
    decode, rows = receiver(target, static), Counter()
    decode.begin(load, 0)
    for _ in range(20):
        while decode.outbox:
            peer, message = decode.outbox.pop(0)
            if peer == load.params.endpoint:
                return rows, message
            senders[peer][1].receive("decode", message, 0)
        for name, (shard, sender) in senders.items():
            while pack := sender.next_pack(0):
                for run in (run for run in pack.cut.runs if run.encoding == Encoding.STATIC):
                    used = pack.scales.inverses[run.plane][run.head : run.head + run.heads]
                    assert (used == shard.held[run.plane] + 1).all()
                sender.announce(pack, name, 0, (0, 0))
            while sender.outbox:
                decode.receive(name, sender.outbox.pop(0)[1], 0)
        while read := decode.next_read(0):
            assert decode.landed(read, True, 0)
            rows += rows_of(target, read.runs)
            decode.free(read)
    raise AssertionError("the hand-over never ended")


def rows_of(shard, runs):
    return Counter(
        (shard.held[run.plane], head, row)
        for run in runs
        for head in range(run.head, run.head + run.heads)
        for row in range(run.start, run.stop)
    )


@given(
    st.lists(st.sampled_from([FULL, LATENT, SLIDING, STATE]), min_size=2, max_size=5),
    st.tuples(st.booleans(), st.booleans()),
    st.integers(1, 500),
    st.booleans(),
    st.data(),
)
def test_each_row_of_decodes_blocks_is_sent_once_or_cleared(model, drafts, stop, static, data):
    sources, targets = (data.draw(engines(model, draft)) for draft in drafts)
    target, start = (
        data.draw(st.sampled_from(targets)),
        BLOCK * data.draw(st.integers(0, (stop - 1) // BLOCK)),
    )
    grant = Grant("t", tuple(str(shard.place) for shard in sources), sources[0].stages)
    params = DecodeParams("t", "tcp://prefill:1", "boot", "c8")
    load = Load(
        "request", params, "decode", grant, tables(stop), start, stop, stop + 1, len(set(drafts)) == 1
    )

    sent, commit = hand_over(sources, target, load, static)

    assert commit == Commit("t", targets.index(target), len(targets))
    read, owned = Counter(), Counter()
    for index in target.held:
        plane, heads = target.planes[index], range(len(target.heads(index)))
        reach = max(start, stop - WINDOW + 1) if plane.window else start
        first, last = (0, 3) if plane.rows else (reach // BLOCK * BLOCK, -(-stop // BLOCK) * BLOCK)
        owned.update((index, head, row) for head in heads for row in range(first, last))
        if not plane.draft or drafts[0]:
            needed = range(3) if plane.rows else range(reach, stop)
            read.update((index, head, row) for head in heads for row in needed)
    sizes = [BLOCK] * len(target.held)
    assert sent == read
    assert sent + rows_of(target, unfilled(target, sizes, load, failed=False)) == owned
    assert rows_of(target, unfilled(target, sizes, load, failed=True)) == owned


def test_a_group_that_a_window_cuts_travels_as_it_is():
    runs, _ = codec.runs(
        Shard((SLIDING,), 0, 1), [Piece(0, 0, 2, 500, 699)], Format("c8", (0,), 700, stop=699)
    )
    assert [(run.start, run.stop, run.encoding) for run in runs] == [
        (500, 512, Encoding.RAW),
        (512, 699, Encoding.C8),
    ]
    assert runs[1].extent_start == 512


def test_windows_and_states_leave_only_at_the_prompts_end():
    assert [codec.sendable(plane, 600, 700) for plane in (FULL, SLIDING, STATE)] == [512, 0, 0]
    assert min(codec.sendable(plane, 2, 2) for plane in (FULL, SLIDING, STATE)) >= STATE.rows


def test_caches_with_different_windows_do_not_pair():
    assert "in a window of 200" in geometry([SLIDING]) != geometry([dataclasses.replace(SLIDING, window=0)])


def test_a_request_takes_no_more_blocks_past_its_window_or_for_a_longer_state():
    assert [group.blocks(3200) for group in GROUPS] == [100, 8, 2]
    assert [group.blocks(64) for group in GROUPS] == [2, 2, 2]
