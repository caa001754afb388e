"""The Responses and Messages APIs through their official clients, with the answers as plain data."""

import json
import re
import uuid

import anthropic
import httpx
import openai

from tests.engines import MODEL

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_RANDOM = ("id", "call_id", "item_id", "signature", "created_at")


def path_of(body):
    return RESPONSES if "input" in body else MESSAGES


def fresh(body):
    return {"model": MODEL, "temperature": 0, "cache_salt": uuid.uuid4().hex} | body


def ask(url, body):
    """A stream goes through the client's own helper, which puts its events together or raises."""
    streams, extra = body.get("stream"), {name: value for name, value in body.items() if name != "stream"}
    options = {"api_key": "unused", "max_retries": 0, "timeout": 120}
    if path_of(body) == MESSAGES:
        own = {name: body[name] for name in ("model", "messages", "max_tokens")}
        http = anthropic.DefaultHttpxClient(verify=False)  # loading certificates is slow, and there is no TLS
        with anthropic.Anthropic(base_url=url, http_client=http, **options) as client:
            if not streams:
                return client.messages.create(**own, extra_body=extra).to_dict(warnings=False)
            with client.messages.stream(**own, extra_body=extra) as stream:
                return stream.get_final_message().to_dict(warnings=False)
    own = {name: body[name] for name in ("model", "input")}
    with openai.OpenAI(
        base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(verify=False), **options
    ) as client:
        if not streams:
            return client.responses.create(**own, extra_body=extra).to_dict(warnings=False)
        with client.responses.stream(**own, extra_body=extra) as stream:
            *_, last = stream
            return last.response.to_dict(warnings=False)


def parsed(text):
    """A stream's payloads. Every event must have its own type for a name, and nothing else in it."""
    payloads = []
    assert text.endswith("\n\n")
    for event in text.split("\n\n")[:-1]:
        name, payload = re.fullmatch(r"event: (\S+)\ndata: (.*)", event).groups()
        payloads.append(json.loads(payload))
        assert payloads[-1]["type"] == name
    return payloads


def events(url, body):
    response = httpx.post(url + path_of(body), json=body | {"stream": True}, timeout=120, verify=False)
    assert response.status_code == 200, response.text
    return parsed(response.text)


def comparable(value, number=float, seen=None):
    """With each random value replaced by the order in which it first came, so that repeats still count."""
    seen = {} if seen is None else seen
    if isinstance(value, dict):
        return {
            name: seen.setdefault(each, len(seen)) if name in _RANDOM else comparable(each, number, seen)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [comparable(each, number, seen) for each in value]
    return number(value) if isinstance(value, float) else value


def joined(payloads):
    """With each run of deltas as one event, since vLLM puts several tokens in one when its reader lags."""
    if "sequence_number" in payloads[0]:
        assert [payload["sequence_number"] for payload in payloads] == list(range(len(payloads)))
    runs = []
    for payload in json.loads(json.dumps(payloads)):
        payload.pop("sequence_number", None)
        holder, key = _text_of(payload)
        text = holder.pop(key) if key else ""
        if key and runs and runs[-1][0] == payload:
            runs[-1][1] += text
        else:
            runs.append([payload, text])
    return runs


def _text_of(payload):
    if isinstance(delta := payload.get("delta"), str):
        return payload, "delta"
    return delta, next((key for key in ("text", "thinking", "partial_json") if key in (delta or ())), None)
