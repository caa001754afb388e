"""Hand-overs between two Ascend engines, and what vllm-ascend's own code says decode should then hold."""

import random
import uuid
from types import SimpleNamespace

import msgspec
import numpy as np
import torch
from vllm_ascend.device.device_op import DeviceOperator
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake_layerwise_connector import (
    MooncakeLayerwiseConnectorWorker,
)
from vllm_ascend.ops.register_custom_ops import _quantize_impl

from kvbaton.cli.model import read_checkpoint
from kvbaton.kernels.reference import ReferenceKernels
from kvbaton.kernels.wire import DTYPES, Lines, Pages
from kvbaton.kv_transfer import codec
from kvbaton.kv_transfer.planes import Plane, Shard
from kvbaton.protocol.messages import Format, Piece
from kvbaton.protocol.transfer import DecodeParams, PrefillParams
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Machine, launch
from tests.ascend.engine import Engine
from tests.engines import until

TOKENS = 300  # three blocks, the last of them part full, in two chunks
SMALL = ("--skip-tokenizer-init", "--max-model-len=1024", "--max-num-batched-tokens=200", "--max-num-seqs=8")
POISON = 0xFF  # NaN, in any float

# vllm-ascend registers this for NPUs only.
_library = torch.library.Library("vllm", "IMPL")
_library.impl("quantize", _quantize_impl, "CPU")


def command(model, role, ranks=1, flags=(), **fields):
    """What `kvbaton prefill` or `kvbaton decode` would run."""
    workers = {"tensorParallel": ranks, "engineArgs": [*SMALL, *flags], **fields.pop(role, {})}
    spec = Spec.model_validate({"model": str(model), "accelerator": "ascend", role: workers, **fields})
    checkpoint = read_checkpoint(spec.model, spec.args_of(role))
    return launch(spec, role, host="127.0.0.1", port=8100, machine=Machine(2, 1, True), checkpoint=checkpoint)


def start(model, role, ranks=1, flags=(), env=None, **fields):
    plan = command(model, role, ranks, flags, **fields)
    return Engine(plan.argv, {**plan.env, **(env or {})})


def random_rows(engine, tokens=TOKENS):
    """By layer, a [token, global head, channel] for each tensor of prefill's cache. Some overflow int8."""
    model, generator = engine.config.model_config, torch.Generator().manual_seed(2)
    heads = 1 if model.use_mla else model.get_total_num_kv_heads()

    def rows(part):
        shape = (tokens, heads, part.shape[3])
        if part.dtype == torch.int8:
            return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)
        return (2 * torch.randn(shape, generator=generator)).to(part.dtype)

    return {name: [rows(part) for part in parts] for name, parts in engine.ranks[0].caches.items()}


def share(rank, rows):
    """The heads that vLLM's projections give a rank."""
    heads, ranks = rows.shape[1], rank.vllm_config.parallel_config.tensor_parallel_size
    if ranks >= heads:
        return rows[:, rank.rank // (ranks // heads), None]
    return rows.chunk(ranks, dim=1)[rank.rank]


def store(rank, name, parts, rows, slots):
    """As a forward pass writes a cache that is not tiled."""
    heads_first = getattr(getattr(rank.layers[name], "impl", None), "use_bnsd_kv_cache", False)
    for part, some in zip(parts, rows, strict=True):
        DeviceOperator.reshape_and_cache(some, some, part, part, slots, use_bnsd=heads_first)


def poison(engine):
    for rank in engine.ranks:
        for parts in rank.caches.values():
            for part in parts:
                part.view(torch.uint8).fill_(POISON)
    free = engine.blocks.get_new_blocks(engine.blocks.get_num_free_blocks())
    random.Random(len(engine.steps)).shuffle(free)
    engine.blocks.free_blocks(free)


def begin(prefill, decode, rows, codec="c8", max_tokens=1):
    """Send both legs of a new prompt, whose cache is to be `rows`."""
    request, source = uuid.uuid4().hex, prefill.descriptor
    tokens = len(next(iter(rows.values()))[0])
    prompt = random.Random(request).choices(range(300), k=tokens)

    def forward(rank, _, tokens, slots):
        for name, parts in rank.caches.items():
            store(rank, name, parts, [share(rank, some)[tokens] for some in rows[name]], slots)

    prefill.forward = forward
    prefill.add(request, prompt, 1, msgspec.to_builtins(PrefillParams(request)))
    params = DecodeParams(request, source.endpoints[0], source.boot_id, codec)
    decode.add(request, prompt, max_tokens, msgspec.to_builtins(params))
    return request


def run(*engines, done):
    def step():
        for engine in engines:
            engine.step()
        return done()

    until(step, "the engines", seconds=120)


def hand_over(prefill, decode, rows, codec="c8"):
    """Gives the blocks of decode that got the cache."""
    poison(prefill)
    poison(decode)
    request = begin(prefill, decode, rows, codec)
    idle = [(engine, engine.blocks.get_num_free_blocks()) for engine in (prefill, decode)]

    def done():
        return decode.finished(request) and all(one.blocks.get_num_free_blocks() == n for one, n in idle)

    run(prefill, decode, done=done)
    # The last token alone, so the rest did come from prefill.
    assert [step for step in decode.steps if step[0] == request] == [(request, TOKENS - 1, 1)]
    return decode.tables[request]


def mismatches(decode, rows, blocks, codec="c8"):
    """The tensors of decode's ranks that differ in any byte from what they should hold, in any block."""
    found, size = [], decode.config.cache_config.block_size
    for name in rows:
        sent = rows[name]
        parts = decode.ranks[0].caches[name]
        if codec == "c8" and parts[0].is_floating_point() and "indexer" not in name:
            sent = [_through_c8(sent[0], Lines.CHANNEL), sent[1]]
            if not decode.config.model_config.use_mla:
                sent[1] = _through_c8(sent[1], Lines.TOKEN)
        # Decode computes the last token itself, and the rest of that block is cleared.
        sent = [
            torch.cat([some[:-1], some.new_zeros(-(TOKENS - 1) % size, *some.shape[1:])]) for some in sent
        ]
        for rank in decode.ranks:
            with rank.entered():
                wanted = _expected(rank, name, [share(rank, some) for some in sent], blocks)
            for index, (part, expected) in enumerate(zip(rank.caches[name], wanted, strict=True)):
                if not torch.equal(part.view(torch.uint8), expected.view(torch.uint8)):
                    found.append((rank.rank, name, index))
    return found


def _expected(rank, name, rows, blocks):
    layer, parts = rank.layers[name], rank.caches[name]
    impl, size = getattr(layer, "impl", None), rank.vllm_config.cache_config.block_size
    expected = [part.clone(memory_format=torch.contiguous_format) for part in parts]
    for part in expected:
        part.view(torch.uint8).fill_(POISON)
    slots = (blocks[:, None] * size + torch.arange(size)).flatten().int()
    if hasattr(layer, "k_cache_scale"):
        rows = impl._quantize_kv_to_int8(*rows, layer, len(slots))
    elif getattr(impl, "fa_quant_layer", False):
        rows[0] = torch.ops.vllm.quantize(
            rows[0], layer.fak_descale, layer.fak_descale_reciprocal, layer.fak_offset
        )
    elif not getattr(impl, "enable_kv_nz", False):
        store(rank, name, expected, rows, slots)
        return expected
    for part, some in zip(expected, rows, strict=True):
        assert part.dtype == some.dtype
        tokens = part.shape[1] * part.shape[2] // some.shape[1]  # of one of the tensor's own blocks
        tiled = MooncakeLayerwiseConnectorWorker.get_nz_cache(
            SimpleNamespace(block_size=[tokens]), some.contiguous(), 0
        )
        part[slots[::tokens].long() // tokens] = tiled.view(-1, *part.shape[1:])
    return expected


def _through_c8(rows, lines):
    """vllm-ascend has no such codec. This is its definition, on one rank and in no layout."""
    tokens, heads, width = rows.shape
    plane, received = Plane("", "", heads, width, lines, DTYPES.index(rows.dtype)), torch.zeros_like(rows)
    wanted = Format("c8", (plane.dtype,), tokens)
    runs, size = codec.runs(Shard((plane,), 0, 1), [Piece(0, 0, heads, 0, tokens)], wanted)
    wire, blocks = torch.zeros(size, dtype=torch.uint8), np.zeros(1, np.int64)
    source, target = (Pages(one.transpose(0, 1)[None, :, None, :, None], lines) for one in (rows, received))
    assert ReferenceKernels([source]).pack(runs, blocks, wire)
    ReferenceKernels([target]).unpack(runs, blocks, wire)
    return received
