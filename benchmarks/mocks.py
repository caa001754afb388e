"""Stand-ins for engines, since no real one here is fast enough to load a router.

One process serves them all, on the server that vLLM uses, so the bytes and the writes are a real worker's.
They answer kvbaton's router and `vllm-router` alike. Decode waits for prefill, and then writes one event for
each of its streams at every step. Like an engine, it runs `seats` requests at once and queues the others.
Each reports its cache as a worker does, and takes four bytes of text for a token.

    python -m benchmarks.mocks SETTINGS
"""

import asyncio
import contextlib
import socket
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send

from benchmarks import servers
from benchmarks.servers import HOST, MODEL
from kvbaton.protocol import prefixes, resume
from kvbaton.protocol.descriptor import HEADROOM_TOKENS, PROTOCOL_VERSION, Compatibility, Descriptor, Role
from kvbaton.protocol.routes import DESCRIPTOR_PATH, FEED_PATH, PROMPT_PATH, TRANSFERS_PATH
from kvbaton.protocol.transfer import Receipt

PATH = "/v1/chat/completions"
WORD = " baton"
DONE = b"data: [DONE]\n\n"
_HEAD = {"id": "chatcmpl-8f2b6c1d9e3a4b57", "object": "chat.completion.chunk", "created": 1790000000}
_PROMPT_TOKENS, _SEAT_TOKENS = 1000, 2048
_REPORT_SECONDS = 0.05


class Settings(msgspec.Struct, frozen=True):
    prefill: list[int]  # ports
    decode: list[int]
    step_seconds: float
    seats: int
    prefill_seconds: float = 0.005

    def urls(self, role: Role) -> list[str]:
        return [f"http://{HOST}:{port}" for port in getattr(self, role)]


@contextlib.contextmanager
def engines(each: int, step_seconds: float, seats: int = 256) -> Iterator[Settings]:
    """So many workers of each role."""
    ports = set[int]()
    while len(ports) < 2 * each:
        ports.add(servers.free_port())
    settings = Settings([*ports][:each], [*ports][each:], step_seconds, seats)
    argv = [sys.executable, "-m", __name__, msgspec.json.encode(settings).decode()]
    with servers.server(argv, settings.decode[0]) as server:
        server.wait()
        yield settings


def _event(delta: dict[str, str], finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish, "token_ids": None}
    return b"data: " + msgspec.json.encode(_HEAD | {"model": MODEL, "choices": [choice]})


_ROLE = _event({"role": "assistant", "content": ""})
_TOKEN, _LAST = _event({"content": WORD}), _event({"content": WORD}, "length")


def stream_of(tokens: int) -> bytes:
    """What a client is to get, byte for byte."""
    return b"\n\n".join([_ROLE, *[_TOKEN] * (tokens - 1), _LAST, DONE])


def completion(tokens: int, cached: int = 0) -> dict[str, Any]:
    message = {"role": "assistant", "content": WORD * tokens}
    message |= _nulls("refusal annotations audio function_call reasoning")
    choice = {"index": 0, "message": message, "finish_reason": "length"}
    choice |= _nulls("logprobs stop_reason token_ids routed_experts")
    details = {"cached_tokens": cached} | _nulls("created_cache_tokens multimodal_tokens")
    usage = {"prompt_tokens": _PROMPT_TOKENS, "total_tokens": _PROMPT_TOKENS + tokens}
    usage |= {
        "completion_tokens": tokens,
        "prompt_tokens_details": details,
        "completion_tokens_details": None,
    }
    said = {"object": "chat.completion", "model": MODEL, "choices": [choice], "usage": usage}
    said |= _nulls("service_tier system_fingerprint prompt_logprobs prompt_token_ids prompt_text")
    return _HEAD | said | _nulls("kv_transfer_params ec_transfer_params metrics")


def _nulls(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def _prompt(body: dict[str, Any]) -> prefixes.Prompt:
    text = msgspec.json.encode(body["messages"])
    digests = prefixes.numbers(prefixes.chain(b"", text))
    return prefixes.Prompt(len(text) // prefixes.TOKEN_BYTES, digests, prefixes.STRIDE)


class _Cache:
    """One worker's, for one router to follow."""

    def __init__(self, seats: int) -> None:
        self.tokens, self.requests = seats * _SEAT_TOKENS, 0
        self._held: OrderedDict[int, None] = OrderedDict()
        self._changes: dict[int, bool] = {}  # whether each is held now

    def store(self, body: dict[str, Any]) -> None:
        for digest in reversed(_prompt(body).digests):
            if digest not in self._held:
                self._held[digest], self._changes[digest] = None, True
            self._held.move_to_end(digest)
        while len(self._held) * prefixes.STRIDE > self.tokens:
            self._changes[self._held.popitem(last=False)[0]] = False

    async def report(self, send: Send) -> None:
        await _start(send, b"application/x-ndjson")
        update, quiet = prefixes.Update(0, 0, self.tokens, None, list(self._held)), 0.0
        while True:
            self._changes, free, sequence = {}, update.free, update.sequence
            await _write(send, msgspec.json.encode(update) + b"\n")
            while not self._changes and free == self._free() and quiet < prefixes.HEARTBEAT_SECONDS:
                await asyncio.sleep(_REPORT_SECONDS)
                quiet += _REPORT_SECONDS
            stored, removed = ([d for d, held in self._changes.items() if held is it] for it in (True, False))
            update, quiet = prefixes.Update(0, sequence + 1, self._free(), sequence, stored, removed), 0.0

    def _free(self) -> int:
        return self.tokens - self.requests * (_PROMPT_TOKENS + HEADROOM_TOKENS)


class _Engines:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seats = {port: asyncio.Semaphore(settings.seats) for port in settings.decode}
        self._computed: dict[str, asyncio.Event] = defaultdict(asyncio.Event)  # by transfer id
        self._caches = {port: _Cache(settings.seats) for port in (*settings.prefill, *settings.decode)}
        self._step = asyncio.Event()

    async def steps(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            due = max(due + self._settings.step_seconds, loop.time())
            await asyncio.sleep(due - loop.time())
            self._step.set()
            self._step.clear()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, port = scope["path"], scope["server"][1]
        role: Role = "decode" if port in self._seats else "prefill"
        if path == PATH:
            body, cache = await _read(receive), self._caches[port]
            cache.store(body)
            cache.requests += 1
            if role == "prefill":
                await self._prefill(body, send)
            else:
                await self._decode(body, self._seats[port], send)
            cache.requests -= 1
        elif path == PROMPT_PATH:
            await _reply(send, _prompt(await _read(receive)))
        elif path == FEED_PATH:
            await self._caches[port].report(send)
        elif path.startswith(TRANSFERS_PATH):
            await _reply(send, Receipt(None, 12 << 20, 22 << 20, 0.004))
        elif path == DESCRIPTOR_PATH:
            await _reply(send, self._descriptor(role, port))
        elif path == "/query":  # the bootstrap server of vLLM's own connector
            await _reply(send, {"0": {"engine_id": str(port), "worker_addr": {"0": {"0": HOST}}}})
        else:
            await _reply(send, {}, 200 if path == "/health" else 404)

    def _descriptor(self, role: Role, port: int) -> Descriptor:
        same = Compatibility(PROTOCOL_VERSION, MODEL, "", "", "")
        engine = (1, "tcp", "cpu", "float32", 128, 8192, 49152)
        endpoints = (f"tcp://{HOST}:{port}",)
        room = {"seats": self._settings.seats, "cache_tokens": self._caches[port].tokens}
        return Descriptor(
            role, f"{port:032}", same, endpoints, True, "", *engine, **room, prefixes="reported"
        )

    async def _prefill(self, body: dict[str, Any], send: Send) -> None:
        await asyncio.sleep(self._settings.prefill_seconds)
        self._computed[body["kv_transfer_params"]["transfer_id"]].set()
        await _reply(send, completion(body["max_tokens"]))

    async def _decode(self, body: dict[str, Any], seats: asyncio.Semaphore, send: Send) -> None:
        """It fails on a request that was not split, which would flatter a router."""
        tokens, streams = body["max_tokens"], body.get("stream")
        transfer_id = body["kv_transfer_params"]["transfer_id"]
        if streams:
            await _start(send, b"text/event-stream; charset=utf-8")
        await self._computed[transfer_id].wait()
        del self._computed[transfer_id]
        async with seats:
            if not streams:
                for _ in range(tokens):
                    await self._step.wait()
                await _reply(send, completion(tokens, cached=_PROMPT_TOKENS - 1))
                return
            mark = resume.MARK + b"[31415]," if resume.FIELD in body else b""
            for count in range(1, tokens + 1):
                await self._step.wait()
                if count == 1:
                    await _write(send, _ROLE + mark + b"\n\n")
                event = _LAST if count == tokens else _TOKEN if count == 1 else _TOKEN + mark
                await _write(send, event + b"\n\n")
        await _write(send, DONE)
        await send({"type": "http.response.body"})


async def _read(receive: Receive) -> Any:
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message["body"]
    return msgspec.json.decode(body)


async def _start(send: Send, form: bytes) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", form)]})


async def _write(send: Send, data: bytes) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": True})


async def _reply(send: Send, document: object, status: int = 200) -> None:
    body = msgspec.json.encode(document)
    headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _serve(settings: Settings) -> None:
    app = _Engines(settings)
    sockets = [socket.create_server((HOST, port)) for port in (*settings.prefill, *settings.decode)]
    config = uvicorn.Config(app, interface="asgi3", lifespan="off", log_level="warning", backlog=4096)
    await asyncio.gather(app.steps(), uvicorn.Server(config).serve(sockets))


if __name__ == "__main__":
    uvloop.run(_serve(msgspec.json.decode(sys.argv[1], type=Settings)))
