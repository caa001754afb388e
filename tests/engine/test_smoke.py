"""The least that must work on a release of vLLM. `make test-oldest` runs it on the oldest."""

import dataclasses

import pytest

from tests.engine.handover import TOLERANCE, Attempt, gap, request, tokens
from tests.engines import DECODE, PREFILL, call, metrics, router, wait_idle

pytestmark = [pytest.mark.engine(turn=1), pytest.mark.slow]


@pytest.fixture
def pair(pool):
    return pool.get(*(dataclasses.replace(one, forked=False) for one in (PREFILL, DECODE)))


@pytest.mark.parametrize("codec", ["none", "c8"])
def test_a_prompt_is_handed_over(pair, codec):
    Attempt(*pair, request(tokens(500)), codec).check(sent=499)


def test_a_failed_hand_over_gives_no_text_and_holds_nothing(pair):
    attempt = Attempt(*pair, request(tokens(300)))
    attempt.offer()
    attempt.check_failure("tokens differs", prompt=tokens(300, seed=1))


def test_the_router_probes_and_serves(pair):
    body = request(tokens(500), temperature=1, seed=3)
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "stream": True}
    with router(pair[:1], pair[1:]) as url:
        probe = call(f"{url}/probe", {"prefill": "prefill-0", "decode": "decode-0"})[1]
        status, answer = call(f"{url}/v1/completions", body)
        stream = call(f"{url}/v1/chat/completions", chat)[1]
        assert not metrics(url)("kvbaton_router_fallbacks_total")
    assert (probe["verdict"], status) == ("pass", 200), (probe, answer)
    assert gap(pair[1], body["prompt"], answer) < TOLERANCE["c8"]
    assert '"finish_reason":"length"' in stream, stream
    assert stream.endswith("data: [DONE]\n\n")
    wait_idle(*pair)
