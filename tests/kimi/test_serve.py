"""The fixture as a user would serve it."""

import pytest

from tests.cli.conftest import kvbaton  # noqa: F401
from tests.engines import call, metrics, until

pytestmark = [pytest.mark.engine(turn=92), pytest.mark.slow]


def test_serve_needs_no_flags_to_pass_the_probe_and_hand_a_chat_over(kvbaton, checkpoint, pool):  # noqa: F811
    pool.empty()
    serve = kvbaton("serve", checkpoint("k3"), "--port", 0)
    url = serve.expect(r" at (http://\S+)/v1 ", seconds=400)[1]
    print(serve.expect(r"Hand-over prefill-0 -> decode-0 passed.*")[0])
    (decode,) = (each["url"] for each in call(f"{url}/fleet")[1]["workers"] if each["role"] == "decode")

    def received():
        return metrics(decode)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

    probed, messages = received(), [{"role": "user", "content": "Who holds the baton?"}]
    request = {"model": checkpoint("k3"), "messages": messages, "max_tokens": 4, "ignore_eos": True}
    status, answer = call(f"{url}/v1/chat/completions", request)
    assert status == 200, answer
    assert answer["usage"]["completion_tokens"] == 4
    assert until(lambda: received() - probed, "the count") == answer["usage"]["prompt_tokens"] - 1
