"""vLLM's own log, after requests that it finds fault with."""

import logging

import pytest

from kvbaton.engine.logs import withhold_requests
from tests import engines
from tests.router.test_logs import FORGED, PRIVATE


@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
def test_values_and_messages_are_withheld_unless_debugging(level, caplog, monkeypatch):
    monkeypatch.setattr(logging, "_logRecordFactory", logging.LogRecord)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(level, "vllm")
    withhold_requests()
    log = logging.getLogger("vllm.entrypoints.openai")
    log.warning("%s has %d: %r", "cmpl-1", 7, FORGED)
    log.warning("%s", {PRIVATE: 1})
    log.warning("%(name)s", {"name": FORGED})
    log.error(ValueError(FORGED), exc_info=ValueError(FORGED))
    logging.getLogger("vllm.v1.engine.async_llm").error("%s", "Why the engine died")
    assert (PRIVATE in caplog.text) == (level == logging.DEBUG)
    for kept in ("cmpl-1 has 7: ", "ValueError", "Why the engine died"):
        assert kept in caplog.text


@pytest.mark.engine(turn=1)
def test_requests_that_real_engines_find_fault_with_stay_out_of_their_logs(pool):
    prefill, decode = pool.get(engines.PREFILL, engines.DECODE)
    said = {"role": "user", "content": FORGED}
    call = {"id": "1", "type": "function", "function": {"name": PRIVATE, "arguments": FORGED}}
    schema = {"name": "a", "schema": {"type": FORGED}}
    chats = [
        {},
        {"model": FORGED},
        {"temperature": FORGED, PRIVATE: 1},
        {"messages": [said | {"content": [{"type": FORGED}]}]},
        {"messages": [said, {"role": "assistant", "tool_calls": [call]}, said]},
        {"chat_template": FORGED},
        {"structured_outputs": {"regex": f"({PRIVATE}"}},
        {"structured_outputs": {"grammar": FORGED}},
        {"response_format": {"type": "json_schema", "json_schema": schema}},
    ]
    sizes = [engine.log.stat().st_size for engine in (prefill, decode)]
    with engines.router([prefill], [decode], api_key=PRIVATE) as url:
        for fields in chats:
            body = {"model": engines.MODEL, "messages": [said], "max_tokens": 2} | fields
            body |= {"input": body["messages"], "max_output_tokens": 2}
            for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/tokenize"):
                assert engines.call(url + path, body, headers={"x-api-key": PRIVATE})[0] != 401
        engines.wait_idle(prefill, decode)
    logged = b"".join(e.log.read_bytes()[size:] for e, size in zip((prefill, decode), sizes, strict=True))
    lines = logged.decode().splitlines()
    assert [line for line in lines if PRIVATE in line] == []
    assert any("withheld" in line for line in lines)
