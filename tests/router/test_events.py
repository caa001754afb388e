import json
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from kvbaton.router.formats import events, rewrite
from tests.router.fake_worker import event

lookalikes = st.sampled_from(
    ['"prompt_tokens_details"', 'data: {"error"', "data: [DONE]\n\n", '"role"', "東🙂"]
)
texts = st.text(max_size=8) | lookalikes


def delta(finish_reason=None, **said):
    return event({"choices": [{"delta": said, "finish_reason": finish_reason}]})


@given(st.lists(texts, max_size=6), st.data())
def test_each_event_comes_out_whole_with_the_read_that_completes_it(words, data):
    stream = b"".join(delta(content=word) for word in words)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    splitter, relayed = events.Splitter(), b""
    for begin, end in pairwise([0, *cuts, len(stream)]):
        relayed += splitter.feed(stream[begin:end])
        assert relayed == b"".join(text + b"\n\n" for text in stream[:end].split(b"\n\n")[:-1])
    assert relayed == stream


@given(texts)
def test_generated_text_is_never_taken_for_protocol(word):
    chunk = delta(content=word)
    assert events.ERROR not in chunk
    assert not chunk.endswith(events.DONE)
    assert rewrite.stream(chunk, {"cached_tokens": 0}) == chunk


def test_comments_and_the_role_chunk_are_no_result():
    opening = b": keep-alive\n\n" + delta(role="assistant", content="")
    assert events.first_result(opening) is None
    for result in (delta(content=""), delta(role="assistant", content="Hi"), delta("stop", role="assistant")):
        assert event(json.loads(events.first_result(opening + result + events.DONE))) == result


def test_usage_is_rewritten_among_other_events_with_decodes_keys():
    def stream(**details):
        return delta(content="a") + event({"usage": {"prompt_tokens_details": details}}) + events.DONE

    prefill = {"cached_tokens": 0, "created_cache_tokens": 256, "multimodal_tokens": None}
    rewritten = rewrite.stream(stream(cached_tokens=299, created_cache_tokens=0), prefill)
    assert rewritten == stream(cached_tokens=0, created_cache_tokens=256)
    # Without prefill's reply, no count is claimed and none becomes null.
    rewritten = rewrite.stream(stream(cached_tokens=299, created_cache_tokens=128), {"cached_tokens": 0})
    assert rewritten == stream(cached_tokens=0, created_cache_tokens=0)
