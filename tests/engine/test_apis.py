"""What a worker refuses of the Responses API. `tests/router/test_whole_api.py` has real engines."""

import asyncio
from types import SimpleNamespace

import pytest


def created(tool, tool_server):
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    from kvbaton.engine import apis

    async def body():
        return {"kvbaton_resume": {"steps": []}}

    async def original(request, _):
        return request

    handler = SimpleNamespace(tool_server=tool_server, _get_data_parallel_rank=lambda _: None)
    request = ResponsesRequest(input="Hello", tools=[tool])
    raw = SimpleNamespace(json=body, headers={})
    return asyncio.run(apis.create_response(handler, original, None, request, raw))


def test_nothing_is_stored_and_only_a_tool_that_vllm_would_run_itself_is_refused():
    from vllm.exceptions import VLLMValidationError

    built_in = {"type": "web_search_preview"}
    function = {"type": "function", "name": "pick", "parameters": {}, "strict": False}
    assert created(built_in, None).store is created(function, object()).store is False
    with pytest.raises(VLLMValidationError, match="`web_search_preview`"):
        created(built_in, object())
