"""Staging memory on each rank, computed, against that of vllm-ascend's layer-wise connector.

That connector is the one that can fill a C8 cache. It stages one whole layer, so the number of layers does
not count. `tests/ascend/test_staging.py` holds the formula here to what its own code allocates.
"""

from kvbaton.kv_transfer.buffer import Slots, UnifiedBuffer

LATENT, ROPE = 512, 64  # DeepSeek V3's, in each of its 61 layers
BLOCK = 128
ALIGNMENT = 2 << 20  # upstream adds this many elements to each of its two buffers
TOKENS = 1_000_000


def upstream_bytes(tokens: int) -> int:
    """An int8 latent and a 16-bit rope, for each token that the cache can hold."""
    rows = -(-tokens // BLOCK) * BLOCK
    return (rows * LATENT + ALIGNMENT) + 2 * (rows * ROPE + ALIGNMENT)


def our_bytes() -> int:
    return UnifiedBuffer(Slots()).slots[0].untyped_storage().nbytes()


def main() -> None:
    ours = our_bytes()
    for tokens in (TOKENS // 4, TOKENS, TOKENS * 4):
        theirs = upstream_bytes(tokens)
        sizes = f"upstream {theirs / 2**20:5.0f} MiB, kvbaton {ours / 2**20:.0f} MiB"
        print(f"{tokens:9,} cached tokens: {sizes}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
