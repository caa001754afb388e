"""Hand-overs between two Ascend engines, and what vllm-ascend's own code says decode should then hold."""

import random
import uuid
from types import SimpleNamespace

import msgspec
import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec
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
from tests.ascend import states
from tests.ascend.engine import Engine
from tests.device.caches import Twins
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


def random_rows(engine, tokens=None):
    """By layer, a [token, global head, channel] for each tensor of prefill's cache. Some overflow int8.

    A recurrent layer has the parts of its state instead, as `states.random` gives them.
    """
    model, generator, rank = engine.config.model_config, torch.Generator().manual_seed(2), engine.ranks[0]

    def rows(name, part):
        shape = (tokens or TOKENS, _heads(rank, name), part.shape[3])
        if part.dtype == torch.int8:
            return torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)
        return (2 * torch.randn(shape, generator=generator)).to(part.dtype)

    return {
        name: states.random(model.hf_text_config, generator)
        if _is_state(rank, name)
        else [rows(name, part) for part in parts]
        for name, parts in rank.caches.items()
    }


def _is_state(rank, name):
    return isinstance(rank.specs[name], MambaSpec)


def _heads(rank, name):
    if isinstance(rank.specs[name], MLAAttentionSpec):
        return 1
    config = rank.vllm_config
    is_draft = rank.layers[name].is_draft_layer
    return (
        config.speculative_config.draft_model_config if is_draft else config.model_config
    ).get_total_num_kv_heads()


def _slots(rank, name, blocks, tokens):
    size = rank.specs[name].block_size
    return (blocks[tokens // size] * size + tokens % size).int()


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
        for part in tree_leaves(rank.caches):
            part.untyped_storage().fill_(POISON)
    free = engine.blocks.get_new_blocks(engine.blocks.get_num_free_blocks())
    random.Random(len(engine.steps)).shuffle(free)
    engine.blocks.free_blocks(free)


def begin(prefill, decode, rows, codec="c8", max_tokens=1):
    """Send both legs of a new prompt, whose cache is to be `rows`."""
    request, source = uuid.uuid4().hex, prefill.descriptor
    tokens = next(len(parts[0]) for name, parts in rows.items() if not _is_state(prefill.ranks[0], name))
    prompt = random.Random(request).choices(range(300), k=tokens)

    def forward(rank, tokens, tables):
        for name, parts in rank.caches.items():
            if _is_state(rank, name):
                # KDA's hook names no layer, and may come before the state is written.
                rank.connector.save_kv_layer("", [], None)
                states.store(rank, name, parts, rows[name], tables[name], int(tokens[-1]) + 1)
            else:
                own = [share(rank, some)[tokens] for some in rows[name]]
                store(rank, name, parts, own, _slots(rank, name, tables[name], tokens))
                rank.connector.save_kv_layer(name, list(parts), None)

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
    """Gives, by layer, the blocks of decode that got the cache."""
    poison(prefill)
    poison(decode)
    decode.zeroed.clear()
    request = begin(prefill, decode, rows, codec)
    idle = [(engine, engine.blocks.get_num_free_blocks()) for engine in (prefill, decode)]

    def done():
        return decode.finished(request) and all(one.blocks.get_num_free_blocks() == n for one, n in idle)

    run(prefill, decode, done=done)
    # The last token alone, so the rest did come from prefill. Speculation may pad that step.
    ((_, first, count),) = (step for step in decode.steps if step[0] == request)
    assert first == TOKENS - 1
    assert count in (1, 1 + decode.config.num_speculative_tokens)
    # A model runner would do that while the load writes them.
    for name, blocks in decode.tables[request].items():
        loaded = blocks[: (TOKENS - 2) // decode.ranks[0].specs[name].block_size + 1]
        assert decode.zeroed.isdisjoint(loaded.tolist())
    return decode.tables[request]


def mismatches(decode, rows, tables, codec="c8"):
    """The tensors of decode's ranks that differ in any byte from what they should hold, in any block.

    A layer that `rows` lacks is a drafter's that prefill does not have, and should be cleared.
    """
    found, first = [], decode.ranks[0]
    sent = {name: _sent(first, name, rows.get(name), codec) for name in first.caches}
    for rank in decode.ranks:
        # Layers of different cache groups overlay one another, so all are written before any is compared.
        twins = Twins(torch.device("cpu"))
        expected = {name: [twins.of(part) for part in parts] for name, parts in rank.caches.items()}
        for part in tree_leaves(expected):
            part.untyped_storage().fill_(POISON)
        with rank.entered():
            for name, parts in expected.items():
                _write(rank, name, parts, sent[name], tables[name])
        for name, parts in rank.caches.items():
            for index, (part, wanted) in enumerate(zip(parts, expected[name], strict=True)):
                if not torch.equal(part.view(torch.uint8), wanted.view(torch.uint8)):
                    found.append((rank.rank, name, index))
    return found


def _sent(rank, name, rows, codec):
    """All rows of a layer's blocks. Decode computes the last token itself, and clears what it is not sent."""
    parts, spec = rank.caches[name], rank.specs[name]
    if _is_state(rank, name):
        return rows
    if rows is None:
        dtypes = (torch.bfloat16 if part.dtype == torch.int8 else part.dtype for part in parts)
        shapes = ((TOKENS, _heads(rank, name), part.shape[3]) for part in parts)
        rows = [torch.zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    window = spec.sliding_window if "SlidingWindow" in type(spec).__name__ else 0
    rows, first = list(rows), max(0, TOKENS - window) if window else 0
    if codec == "c8" and parts[0].is_floating_point() and "indexer" not in name:
        # A recurrent model's prefill stops before the last token, so no scale covers it.
        computed = TOKENS - any(_is_state(rank, other) for other in rank.caches)
        for index, lines in enumerate([Lines.CHANNEL] if isinstance(spec, MLAAttentionSpec) else Lines):
            rows[index] = _through_c8(rows[index][:computed], lines, window, first)
    whole = [
        some.new_zeros(-(-(TOKENS - 1) // spec.block_size) * spec.block_size, *some.shape[1:])
        for some in rows
    ]
    for target, some in zip(whole, rows, strict=True):
        target[first : TOKENS - 1] = some[first : TOKENS - 1]
    return whole


def _write(rank, name, parts, rows, blocks):
    layer = rank.layers[name]
    if _is_state(rank, name):
        states.store(rank, name, parts, rows, blocks, TOKENS - 1)
        return
    impl, size = getattr(layer, "impl", None), rank.specs[name].block_size
    tokens = torch.arange(len(rows[0]))
    tokens = tokens[blocks[tokens // size] != 0]  # that block stands in for those behind a window
    rows, slots = [share(rank, some)[tokens] for some in rows], _slots(rank, name, blocks, tokens)
    if hasattr(layer, "k_cache_scale"):
        rows = impl._quantize_kv_to_int8(*rows, layer, len(slots))
    elif getattr(impl, "fa_quant_layer", False):
        rows[0] = torch.ops.vllm.quantize(
            rows[0], layer.fak_descale, layer.fak_descale_reciprocal, layer.fak_offset
        )
    elif not getattr(impl, "enable_kv_nz", False):
        store(rank, name, parts, rows, slots)
        return
    for part, some in zip(parts, rows, strict=True):
        assert part.dtype == some.dtype
        tokens = part.shape[1] * part.shape[2] // some.shape[1]  # of one of the tensor's own blocks
        tiled = MooncakeLayerwiseConnectorWorker.get_nz_cache(
            SimpleNamespace(block_size=[tokens]), some.contiguous(), 0
        )
        part[slots[::tokens].long() // tokens] = tiled.view(-1, *part.shape[1:])


def _through_c8(rows, lines, window, first):
    """vllm-ascend has no such codec. This is its definition, on one rank and in no layout."""
    tokens, heads, width = rows.shape
    plane = Plane("", "", heads, width, lines, DTYPES.index(rows.dtype), window=window)
    received = torch.zeros_like(rows)
    wanted = Format("c8", (plane.dtype,), tokens, stop=TOKENS - 1)
    runs, size = codec.runs(Shard((plane,), 0, 1), [Piece(0, 0, heads, first, tokens)], wanted)
    wire, blocks = torch.zeros(size, dtype=torch.uint8), np.zeros(1, np.int64)
    source, target = (Pages(one.transpose(0, 1)[None, :, None, :, None], lines) for one in (rows, received))
    assert ReferenceKernels([source]).pack(runs, blocks, wire)
    ReferenceKernels([target]).unpack(runs, blocks, wire)
    return received
