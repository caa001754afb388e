"""A scripted worker, for the faults that a real engine cannot be made to give on demand.

Its answers have the shapes of vLLM 0.32's, which `test_fidelity.py` checks against a real server. As on a
real engine, a decode leg is validated at once, and then waits until prefill has computed or released its KV.
"""

import asyncio
import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass

import msgspec
from aiohttp import web

from kvbaton.protocol import prefixes, routes
from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility, Descriptor
from kvbaton.protocol.routes import DESCRIPTOR_PATH, EXPORTS_PATH, SECRET_HEADER, TRANSFERS_PATH, secret_proof
from kvbaton.protocol.stats import EngineStats, Histogram
from kvbaton.protocol.transfer import Receipt

SECRET = b"the deployment's secret"
MODEL = "fake-model"
WORDS = ["Grüße", " aus", " 東京", " 🙂"]
TEXT = "".join(WORDS)
PROMPT_TOKENS = 300
STEP_SECONDS = 0.02  # that its figures give to each step
ENGINE_DEAD = "EngineCore encountered an issue. See stack trace (above) for the root cause."
DONE = b"data: [DONE]\n\n"
COMPATIBILITY = Compatibility(PROTOCOL_VERSION, MODEL, "geometry", "settings", "weights")
POSTS = (
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
    *("/v1/messages/count_tokens", "/tokenize", "/detokenize"),
)
REPORTS = {"prefixes": "reported", "cache_tokens": 1 << 20}  # for the descriptor of a worker with a feed
# By transfer id, across the workers of this process: None once the KV is there, or why it never will be.
TRANSFERS = defaultdict(asyncio.Future)


def descriptor(role, **changes):
    fields = {
        "boot_id": f"{role}-boot",
        "compatibility": COMPATIBILITY,
        "endpoints": ("tcp://127.0.0.1:1",),
        "runs_whole": True,
        "node": "node-a",
        "tensor_parallel": 1,
        "transport": "tcp",
        "kernels": "cpu",
        "dtype": "float32",
        "block_size": 128,
        "max_model_len": 4096,
        "vocab_size": 1000,
    }
    return Descriptor(role, **fields | changes)


def rendered(text, adapter="", salt=""):
    """The `Prompt` that a fake worker gives for a text: each of its bytes is a token."""
    return prefixes.of_tokens(prefixes.root(SECRET, adapter, salt), list(text.encode()))


def settle(transfer_id, failure=None):
    if not TRANSFERS[transfer_id].done():
        TRANSFERS[transfer_id].set_result(failure)


def error(code, message):
    kind = "InternalServerError" if code >= 500 else "BadRequestError"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def event(payload):
    return b"data: " + json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode() + b"\n\n"


def marked(event, mark):
    return event[:-2] + b"\n:kvbaton " + mark.encode() + b"\n\n"


def preemption(stop_reason):
    return event({"choices": [{"index": 0, "finish_reason": "stop", "stop_reason": stop_reason}]})


def usage(generated, **more):
    counts = {"prompt_tokens": PROMPT_TOKENS, "total_tokens": PROMPT_TOKENS + generated}
    return counts | {"completion_tokens": generated} | more


def chunks(chat, body, cached):
    """The events of a good stream, less `DONE`."""
    kind = "chat.completion.chunk" if chat else "text_completion"
    head = {"id": "cmpl-1", "object": kind, "created": 1, "model": MODEL}
    options = body.get("stream_options") or {}
    said = [{"delta": {"content": word}} if chat else {"text": word} for word in WORDS]
    opening = [{"delta": {"role": "assistant", "content": ""}}] if chat else []
    for count, choice in enumerate(opening + said, start=1 - len(opening)):
        finish = "length" if count == len(WORDS) else None
        chunk = head | {"choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish}]}
        yield event(chunk | ({"usage": usage(count)} if options.get("continuous_usage_stats") else {}))
    if options.get("include_usage"):
        details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
        yield event(head | {"choices": [], "usage": usage(len(WORDS), **details)})


def completion(chat, body, cached, drift=0.0):
    words = WORDS[: body.get("max_tokens")]
    text = "".join(words)
    said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
    asked = {f"token_id:{token}": -1 - token / 100 - drift for token in range(body.get("logprobs") or 0)}
    logprobs = {"top_logprobs": [asked]} if asked else None
    details = None if cached is None else {"cached_tokens": cached, "multimodal_tokens": None}
    return {
        "id": "cmpl-1",
        "object": "chat.completion" if chat else "text_completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, **said, "logprobs": logprobs, "finish_reason": "length"}],
        "usage": usage(len(words), prompt_tokens_details=details),
        "kv_transfer_params": body.get("kv_transfer_params"),  # a connector may return any
    }


@dataclass
class Call:
    """One completion request, as a worker saw it."""

    worker: "FakeWorker"
    request: web.Request
    raw: bytes
    cancelled: bool = False

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def params(self):
        return self.body.get("kv_transfer_params")

    @property
    def rank(self):
        return self.request.headers.get("X-data-parallel-rank")

    @property
    def chat(self):
        return "chat" in self.request.path

    @property
    def collects(self):
        """Whether it is a decode leg under kvbaton's connector."""
        return "endpoint" in (self.params or {})

    def computed(self):
        """Prefill's KV is out, whether or not its reply follows."""
        settle(self.params["transfer_id"])

    def events(self):
        return list(chunks(self.chat, self.body, self.worker.cached))

    async def open_stream(self, *pieces):
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(self.request)
        for piece in pieces:
            await response.write(piece)
        return response


class FakeWorker:
    """Answers each request with the next behaviour in `script`, and after those, with `habit`."""

    def __init__(self, role, secret=SECRET, **changes):
        self.descriptor = descriptor(role, **changes)
        self.secret = secret
        self.names = [self.descriptor.compatibility.model]  # with any aliases and adapters
        self.script = []
        self.habit = answer
        self.calls = []
        self.released = []
        self.discarded = []
        self.receipts = {}
        self.receipts_asked = 0
        self.receipt = Receipt(None, 530, 1000, 0.5, error_energy=1.0, signal_energy=10_000.0)
        self.cached = 128 if role == "prefill" else PROMPT_TOKENS - 1
        self.drift = 0.0  # of every logprob
        self.polls = 0
        self.loading = False
        self.control_hangs = False  # the descriptor and the release
        self.frozen = False
        self.proceed = threading.Event()
        # Its feed reports these whenever they change, by data-parallel rank.
        self.holds = defaultdict(frozenset)
        self.free = defaultdict(lambda: self.descriptor.cache_tokens)
        self.feeds = []  # the responses that routers have opened
        self.feed_down = False
        self.renders = []  # the bodies whose prompts it was asked for
        self.stats_asked = 0
        self.stats_reply = None  # a coroutine function, to answer in place of `stats`
        self.figures = {}  # fields of its `stats` that a test has set

    async def start(self, host="127.0.0.1", port=0):
        self._started, self._earlier_calls = time.monotonic(), len(self.calls)
        app = web.Application(client_max_size=2**26)
        for path in POSTS:
            app.router.add_post(path, self._generate)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get(DESCRIPTOR_PATH, self._describe)
        app.router.add_get(routes.FEED_PATH, self._feed)
        app.router.add_get(routes.STATS_PATH, self._stats)
        app.router.add_post(routes.PROMPT_PATH, self._render)
        app.router.add_route("*", TRANSFERS_PATH + "{id}", self._transfer)
        app.router.add_delete(EXPORTS_PATH + "{id}", self._discard)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, host, port, backlog=512)
        await self._site.start()
        self.host, self.port = self._runner.addresses[0][:2]
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

    async def stop(self):
        await self._runner.cleanup()

    async def stop_listening(self):
        await self._site.stop()

    async def kill(self):
        """Its connections break, and its port refuses new ones."""
        await self.stop_listening()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def restart(self):
        """As a new process on the same address."""
        await self.stop()
        self.descriptor = msgspec.structs.replace(self.descriptor, boot_id=self.descriptor.boot_id + "+")
        await self.start(self.host, self.port)

    async def thawed(self):
        while self.frozen:
            await asyncio.sleep(0.01)

    async def held(self):
        """Until the test lets it proceed."""
        while not self.proceed.is_set():
            await asyncio.sleep(0.01)

    async def _generate(self, request):
        call = Call(self, request, await request.read())
        self.calls.append(call)
        try:
            await self.thawed()
            return await self._behave(call)
        except asyncio.CancelledError:
            call.cancelled = True
            raise
        except ConnectionResetError:
            call.cancelled = True
            return web.Response()

    async def _behave(self, call):
        """A leg that gets no KV uses up none of the script."""
        upcoming = self.script[0] if self.script else self.habit
        if (
            call.collects
            and not getattr(upcoming, "at_once", False)
            and (refusal := await collect(call)) is not None
        ):
            return refusal
        response = await (self.script.pop(0) if self.script else self.habit)(call)
        if (call.params or {}).get("do_remote_decode") and _is_completion(response):
            call.computed()
        return response

    async def _models(self, _):
        return web.json_response(
            {"object": "list", "data": [{"id": name, "object": "model"} for name in self.names]}
        )

    async def _describe(self, request):
        self.polls += 1
        await self._admit(request)
        return web.Response(status=503) if self.loading else _encoded(self.descriptor)

    def stats(self):
        """As if each request since its start had been answered alone, by an engine that is now idle."""
        own, calls = self.descriptor, self.calls[self._earlier_calls :]
        ranks, count = len(own.endpoints), len(calls)
        handovers = sum(call.collects or "collector" in (call.params or {}) for call in calls)
        received = sum(call.collects for call in calls) * (PROMPT_TOKENS - 1)
        cached = (self.cached or 0) * count if own.role == "prefill" else 0
        generated = sum(len(WORDS[: call.body.get("max_tokens")]) for call in calls)
        gaps = generated - count
        fields = {
            "boot_id": own.boot_id,
            "ranks": ranks,
            "seats": own.seats * ranks,
            "cache_tokens": own.cache_tokens * ranks,
            "running": 0,
            "waiting": 0,
            "cache_used": 0.0,
            "computed_tokens": PROMPT_TOKENS * count - cached - received,
            "cached_tokens": cached,
            "received_tokens": received,
            "generated_tokens": generated,
            "busy_seconds": generated * STEP_SECONDS,
            "steps": generated,
            "handovers": handovers,
            "failed_handovers": 0,
            "wire_bytes": handovers * self.receipt.wire_bytes,
            "token_gaps": Histogram((0.015, 0.025), (0, gaps, 0), gaps * STEP_SECONDS),
            "requests": count,
            "step_tokens": 200,
            "accelerator": "cpu",
            "uptime": time.monotonic() - self._started,
        }
        return EngineStats(**fields | self.figures)

    async def _stats(self, request):
        self.stats_asked += 1
        await self._admit(request)
        return await self.stats_reply() if self.stats_reply else _encoded(self.stats())

    async def _feed(self, request):
        await self._admit(request)
        if self.feed_down:
            return web.Response(status=503)
        response, sent = web.StreamResponse(), {}
        await response.prepare(request)
        self.feeds.append(response)
        while not self.feed_down:
            for rank in range(len(self.descriptor.endpoints)):
                holds, free = frozenset(self.holds[rank]), self.free[rank]
                after, held, was_free = sent.get(rank, (None, frozenset(), None))
                if (holds, free) != (held, was_free):
                    sent[rank] = ((after or 0) + 1, holds, free)
                    update = prefixes.Update(rank, sent[rank][0], free, after, holds - held, held - holds)
                    await response.write(msgspec.json.encode(update) + b"\n")
            await asyncio.sleep(0.01)
        return response

    async def _render(self, request):
        body = await request.json()
        await self._admit(request, lambda: self.renders.append(body))
        text = body.get("prompt") or "".join(str(each["content"]) for each in body.get("messages", ()))
        if not isinstance(text, str) or "image_url" in text:
            return web.Response(status=422)
        adapter = body.get("model") if body.get("model") in self.names[1:] else ""
        return _encoded(rendered(text, adapter, body.get("cache_salt") or ""))

    async def _transfer(self, request):
        transfer_id = request.match_info["id"]
        if request.method == "DELETE":
            await self._admit(request, lambda: self.released.append(transfer_id))
            settle(transfer_id, "the router released the transfer")
            return web.Response(status=204)
        self.receipts_asked += 1
        await self._admit(request)
        receipt = self.receipts.get(transfer_id)
        return _encoded(receipt) if receipt else web.Response(status=404)

    async def _discard(self, request):
        await self._admit(request, lambda: self.discarded.append(request.match_info["id"]))
        return web.Response(status=204)

    async def _admit(self, request, note=lambda: None):
        if request.headers.get(SECRET_HEADER) != secret_proof(self.secret):
            raise web.HTTPForbidden
        await self.thawed()
        note()
        if self.control_hangs:
            await self.held()


def _encoded(struct):
    return web.Response(body=msgspec.json.encode(struct), content_type="application/json")


def _is_completion(response):
    return (response.status, response.content_type) == (
        200,
        "application/json",
    ) and b"abort" not in response.body


async def collect(call):
    """Wait for prefill. Returns decode's response if the KV never comes."""
    transfer_id = call.params["transfer_id"]
    if failure := await asyncio.shield(TRANSFERS[transfer_id]):
        return await fail_transfer(failure)(call)
    call.worker.receipts[transfer_id] = call.worker.receipt
    return None


# Behaviours.


def at_once(behaviour):
    """On decode, without waiting for prefill."""

    async def eager(call):
        return await behaviour(call)

    eager.at_once = True
    return eager


async def answer(call):
    worker = call.worker
    if call.body.get("stream"):
        return await call.open_stream(*call.events(), DONE)
    headers = {"x-request-id": call.request.headers.get("x-request-id", "none"), "x-internal": "1"}
    document = completion(call.chat, call.body, worker.cached, worker.drift)
    return web.json_response(document, headers=headers)


@at_once
async def check_model(call):
    if (name := call.body.get("model")) and name not in call.worker.names:
        return await reply(404, f"The model `{name}` does not exist.")(call)
    refusal = await collect(call) if call.collects else None
    return await answer(call) if refusal is None else refusal


async def trickle(call):
    """A stream that takes a tenth of a second."""
    if not call.body.get("stream"):
        return await answer(call)
    response = await call.open_stream()
    for piece in (*call.events(), DONE):
        await asyncio.sleep(0.02)
        await response.write(piece)
    return response


async def wait(call):
    await call.worker.held()
    return await answer(call)


async def hang_up(call):
    call.request.transport.abort()
    return web.Response()


async def crash(call):
    await call.worker.kill()
    return web.Response()


async def abort(call):
    """What vLLM makes of a request that its engine gives up, as at shutdown."""
    document = completion(call.chat, call.body, None)
    document["choices"][0]["finish_reason"] = "abort"
    return web.json_response(document)


def after(first, then):
    """`then`, once the test's condition `first()` holds."""

    async def behaviour(call):
        while not first():
            await asyncio.sleep(0.005)
        return await then(call)

    behaviour.at_once = getattr(then, "at_once", False)
    return behaviour


def reply(status, message, **headers):
    async def behaviour(call):
        text = message(call) if callable(message) else message
        return web.json_response(error(status, text), status=status, headers=headers)

    return at_once(behaviour) if status < 500 else behaviour


def fail_transfer(cause):
    """What vLLM makes of `finish_reason: error`."""

    async def behaviour(call):
        transfer_id = call.params["transfer_id"]
        call.worker.receipts[transfer_id] = Receipt(failure=cause.format(**call.params))
        if not call.body.get("stream"):
            return await reply(500, "Internal server error")(call)
        response = await call.open_stream(b": keep-alive\n\n", *call.events()[: call.chat])
        await asyncio.sleep(0.02)  # so that the error comes in a read of its own
        await response.write(event(error(500, "Internal server error")) + DONE)
        return response

    return behaviour


def stream(*pieces):
    async def behaviour(call):
        return await call.open_stream(*pieces)

    return behaviour


def pause_stream(then):
    """Send the first token, wait for the test, and `then(call, response, the remaining events)`."""

    async def behaviour(call):
        events, sent = call.events(), 1 + call.chat
        response = await call.open_stream(*events[:sent])
        await call.worker.held()
        await then(call, response, events[sent:])
        return response

    return behaviour


async def finish(call, response, rest):
    await response.write(b"".join(rest) + DONE)


async def page(call):
    """As from a proxy that stands where a worker should."""
    return web.Response(text="<html>Welcome</html>", content_type="text/html")
