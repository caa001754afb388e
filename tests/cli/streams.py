"""A client of a real router."""

import json

import httpx


def answer(url, body, meanwhile=lambda: None):
    """A stream's token ids and text, which must end in order. `meanwhile` runs after its first event."""
    body = {**body, "stream": True, "return_token_ids": True, "logprobs": None}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=120) as stream:
        assert stream.status_code == 200, stream.read()
        lines = (line.removeprefix("data: ") for line in stream.iter_lines() if line)
        first = next(lines)
        meanwhile()
        *events, last = first, *lines
    assert last == "[DONE]"
    choices = [json.loads(event)["choices"][0] for event in events]
    ids = [token for choice in choices for token in choice["token_ids"]]
    assert len(ids) == body["max_tokens"]
    return ids, "".join(choice["text"] for choice in choices)
