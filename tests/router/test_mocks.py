"""The benchmarks' mock engines, against vLLM's own types."""

import json

from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionResponse,
    ChatCompletionStreamResponse,
)

from benchmarks import mocks


def test_a_mocks_events_are_the_bytes_that_vllm_would_write():
    *chunks, done, _ = mocks.stream_of(2).split(b"\n\n")
    for chunk in chunks:
        parsed = ChatCompletionStreamResponse.model_validate_json(chunk.removeprefix(b"data: "))
        assert not parsed.model_extra
        assert chunk.decode() == f"data: {parsed.model_dump_json(exclude_unset=True)}"
    assert (len(chunks), done) == (3, b"data: [DONE]")


def test_a_mocks_completion_has_the_fields_that_vllm_would_write():
    parsed = ChatCompletionResponse.model_validate(mocks.completion(2))
    assert not parsed.model_extra
    assert json.loads(parsed.model_dump_json()) == mocks.completion(2)
