"""A server whose every answer a test dictates. `test_real.py` compares its events with vLLM's."""

import asyncio
import contextlib
import json
import threading

from aiohttp import web

DONE = b"data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def token(text=" a", finish=None, chat=False):
    said = {"delta": {"content": text}} if chat else {"text": text}
    return event(choices=[{"index": 0, **said, "finish_reason": finish}])


def prompt_of(body):
    return body["messages"][0]["content"] if "messages" in body else body["prompt"]


def events(body, tokens=None, added=0):
    """A whole answer. Each word of the prompt is a token."""
    chat, asked = "messages" in body, body.get("max_tokens") or body["max_completion_tokens"]
    tokens = tokens or asked
    parts = [event(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}}])] * chat
    parts += [token(chat=chat)] * (tokens - 1)
    parts.append(token(finish="length" if tokens == asked else "stop", chat=chat))
    if "stream_options" in body:
        usage = {"prompt_tokens": len(prompt_of(body).split()) + added, "completion_tokens": tokens}
        parts.append(event(choices=[], usage=usage))
    return [*parts, DONE]


class Server:
    """`answer(body)` gives a response, or a stream's parts: bytes, or a function that is awaited."""

    def __init__(self, answer=events, *, routes=("completions", "chat/completions"), models=None, key=None):
        self.answer, self.routes, self.key = answer, routes, key
        self.models = [{"id": "tiny"}] if models is None else models
        self.bodies = []

    @property
    def load(self):
        """The requests after the one short trial."""
        return self.bodies[1:]

    async def handle(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        route = request.path.removeprefix("/v1/")
        if route == "models" and self.models:
            return web.json_response({"data": self.models})
        if route not in self.routes:
            return web.json_response({"detail": "Not Found"}, status=404)
        self.bodies.append(body := await request.json())
        if isinstance(parts := self.answer(body), web.Response):
            return parts
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await (response.write(part) if isinstance(part, bytes) else part(request))
        return response


@contextlib.contextmanager
def running(server):
    async def start():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", server.handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return runner

    loop = asyncio.new_event_loop()
    runner = loop.run_until_complete(start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def hang(_):
    await asyncio.Event().wait()


async def reset(request):
    request.transport.abort()
    await hang(request)
