"""Attention residuals against their formula."""

import pytest
import torch

from kvbaton.plugins.kimi_k3.residuals import mix
from tests.kimi.reference import mixture


def draw(count, tokens, width, dtype=torch.float32):
    """Candidates of very different sizes, since the scores must not depend on those and the sum must."""
    generator = torch.Generator().manual_seed(0)
    candidates = [torch.randn(tokens, width, generator=generator) * 3.0**at / 100 for at in range(count)]
    norm, projection = torch.randn(2, width, generator=generator)
    return [candidate.to(dtype) for candidate in candidates], norm, projection / width**0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("count", "tokens", "width"), [(1, 3, 8), (2, 1, 96), (3, 0, 8), (8, 41, 7168)])
def test_the_mixture_is_the_formulas(count, tokens, width, dtype):
    candidates, norm, projection = draw(count, tokens, width, dtype)
    expected = mixture(candidates, norm, projection, 1e-5)
    rounding = max(torch.finfo(dtype).eps, 1e-4)
    mixed = mix(candidates, norm * projection, 1e-5)
    torch.testing.assert_close(mixed, expected, atol=1e-3, rtol=rounding)


def test_candidates_that_are_zero_or_whose_squares_overflow_their_dtype_are_mixed():
    candidates = [torch.zeros(2, 16).half(), torch.full((2, 16), 60000.0).half()]
    assert mix(candidates, torch.zeros(16), 1e-5).unique().tolist() == [30000]


def test_nothing_larger_than_the_result_is_allocated():
    candidates, norm, _ = draw(8, 4096, 512)
    with torch.profiler.profile(profile_memory=True) as profile:
        mixed = mix(candidates, norm, 1e-5)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == mixed.nbytes
