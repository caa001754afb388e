"""Static scales between the ranks, and the planes that keep a dtype of their own."""

from dataclasses import replace

import pytest
import torch

from kvbaton.kernels.wire import DTYPES, INT8, Encoding, Lines, Scales
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.buffer import Slots
from kvbaton.kv_transfer.machine import Timing
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.kv_transfer.scales import ScaleBook, state
from kvbaton.prefill_worker.sender import Sender
from kvbaton.protocol import messages
from kvbaton.protocol.messages import Fetch, Format, GiveScales, Inverse, Piece

BF16 = DTYPES.index(torch.bfloat16)
MLA = (
    Plane("layer", "latent", 1, 512, Lines.CHANNEL, BF16),
    Plane("layer", "rope", 1, 64, Lines.TOKEN, BF16, exact=True),
)


@pytest.mark.parametrize(("latent", "encoding"), [(INT8, Encoding.STATIC), (BF16, Encoding.C8)])
def test_rope_keeps_the_models_dtype_whatever_the_latent_takes(latent, encoding):
    pieces = [Piece(plane, 0, 1, 128, 256) for plane in (0, 1)]
    runs, size = codec.runs(Shard(MLA, 0, 1), pieces, Format("c8", (latent, BF16), 300))
    assert [(run.encoding, run.dtype) for run in runs] == [(encoding, latent), (Encoding.RAW, BF16)]
    assert size - runs[1].offset == 128 * 64 * 2


def test_scales_larger_than_a_message_arrive_in_parts():
    planes = tuple(Plane(str(layer), "K", 32, 128, Lines.CHANNEL, INT8) for layer in range(160))
    scales = Scales(tuple(torch.rand(160, 32, 128, generator=torch.Generator().manual_seed(0))))
    stated = state(Shard(planes, 0, 1), scales)
    book, wanted = ScaleBook(Shard(planes, 3, 4)), Format("c8", (INT8,) * 160, 1, stated.digest)
    assert len(stated.parts) > 1
    for part in stated.parts:
        assert book.find(wanted) is None
        sent = messages.encode(GiveScales("transfer", stated.digest, part), b"secret")
        assert len(sent) <= messages.MAX_MESSAGE_BYTES
        book.add(stated.digest, messages.decode(sent, b"secret").inverses)
    assert torch.equal(torch.stack(book.find(wanted).inverses), torch.stack(scales.inverses)[:, 24:])


@pytest.mark.parametrize(
    "inverse", [Inverse(2, 0, 0, bytes(2048)), Inverse(0, 1, 0, bytes(2048)), Inverse(0, 0, 0, bytes(2047))]
)
def test_scales_that_fit_no_plane_fail_the_transfer_and_not_the_worker(inverse):
    sender = fetching(MLA, Format("c8", (INT8, BF16), 9, "digest"))
    sender.next_pack(0)
    sender.receive("decode", GiveScales("transfer", "digest", (inverse,)), 0)
    assert "cannot use decode's scales" in sender.outbox[-1][1].reason


@pytest.mark.parametrize(("ours", "theirs"), [(INT8, BF16), (BF16, INT8)])
def test_a_plane_that_travels_as_it_is_cannot_be_int8_on_one_side_only(ours, theirs):
    sender = fetching((MLA[0], replace(MLA[1], dtype=ours)), Format("c8", (INT8, theirs), 9, "digest"))
    assert "rope in layer" in sender.outbox[-1][1].reason


def fetching(planes, wanted):
    sender = Sender(Shard(planes, 0, 1), Slots(), Timing())
    fetch = Fetch("transfer", "boot", 0, (Piece(0, 0, 1, 0, 8),), wanted, 1 << 20, False)
    sender.receive("decode", fetch, 0)
    return sender
