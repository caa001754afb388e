"""Tells a router what a request's prompt is, by running vLLM's own handler up to where it would generate.

So templates, tools, truncation and special tokenizers are the engine's own. It runs on the server's loop.
"""

import json
import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from kvbaton.protocol import prefixes, resume
from kvbaton.protocol.prefixes import Prompt

# By path: the request's class, the handler in the application's state, and its method.
_APIS: dict[str, tuple[Any, str, str]] = {
    "/v1/completions": (CompletionRequest, "openai_serving_completion", "create_completion"),
    "/v1/chat/completions": (ChatCompletionRequest, "openai_serving_chat", "create_chat_completion"),
    "/v1/responses": (ResponsesRequest, "openai_serving_responses", "create_responses"),
    "/v1/messages": (AnthropicMessagesRequest, "anthropic_serving_messages", "create_messages"),
}
# These put generation off until after the handler has returned, or keep something of the request.
_DROPPED = ("stream", "stream_options", "use_beam_search", "background", "store", resume.FIELD)
_NESTING = ("messages", "input", "content", "output")
_MEDIA = re.compile("image|audio|video|embeds")

_rendering = ContextVar("rendering", default=False)


class _Rendered(BaseException):
    """Not an Exception, which a handler might turn into an answer."""


def generate(original: Callable[..., Any], prompt: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the engine client's `generate`."""
    if _rendering.get():
        raise _Rendered(prompt, kwargs.get("lora_request"))
    return original(prompt, *args, **kwargs)


async def render(state: Any, secret: bytes, path: str, body: bytes) -> Prompt | None:
    """Of a request's first prompt. None for one with media, or that vLLM refuses: its leg will say why."""
    token = _rendering.set(True)
    try:
        kind, handler, method = _APIS[path]
        fields = {name: value for name, value in json.loads(body).items() if name not in _DROPPED}
        if not (fields.get("prompt_embeds") or any(has_media(fields.get(name)) for name in _NESTING)):
            await getattr(getattr(state, handler), method)(kind.model_validate(fields), None)
    except _Rendered as rendered:
        prompt, adapter = rendered.args
        if prompt["type"] == "token":
            root = prefixes.root(secret, adapter.lora_name if adapter else "", prompt.get("cache_salt") or "")
            return prefixes.of_tokens(root, prompt["prompt_token_ids"])
    except Exception:  # vLLM refuses a body with errors of many kinds
        return None
    finally:
        _rendering.reset(token)
    return None


def has_media(part: object) -> bool:
    """To render media would fetch them once more, and mark them as sent to an engine that never got them."""
    if isinstance(part, list):
        return any(map(has_media, part))
    if not isinstance(part, dict):
        return False
    kind = str(part.get("type"))
    if any(_MEDIA.search(name) for name in (kind, *part) if part.get(name, kind) is not None):
        return True
    # A tool call's `input` is the model's own JSON, and may have any keys.
    return has_media(part.get("content")) or has_media(part.get("output"))
