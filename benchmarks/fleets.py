"""The sides that are compared: two engines and a router each, on the same cores, with none pinned."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from benchmarks import load, servers
from benchmarks.servers import Server

# vLLM wants a chunk to hold a token of every sequence, so this is the smallest chunk too.
_ARGS = ("--max-num-seqs", "32")
_DEV = {"VLLM_SERVER_DEV_MODE": "1"}  # for /reset_prefix_cache


@dataclass(frozen=True)
class Side:
    front: Server
    engines: Sequence[Server]  # prefill and then decode, if it is split
    split: bool = True

    @contextlib.contextmanager
    def trial(self, prompt_tokens: int, warm: bool = False) -> Iterator[None]:
        """Empties the prefix caches but a warm prefill's, and checks afterwards that this much KV arrived."""
        for engine in self.engines[warm:]:
            engine.post("/reset_prefix_cache").close()
        before = self._received()
        time.sleep(0.2)  # for engines that have just worked to go back to sleep
        yield
        if self.split and (received := self._received() - before) < prompt_tokens:
            logs = "\n".join(server.log.read_text()[-2000:] for server in (self.front, *self.engines))
            raise RuntimeError(f"decode received KV for {received:.0f} of {prompt_tokens} tokens:\n{logs}")

    def _received(self) -> float:
        return self.engines[1].metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


class Fleets(contextlib.ExitStack):
    """Starts each side when it is first asked for. To save memory, one `plain` side runs at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._plain: dict[int, Side] = {}
        self._plain_servers = self.enter_context(contextlib.ExitStack())

    @cached_property
    def ours(self) -> Side:
        engines = _engines(self, "ours")
        return _ready(Side(self.enter_context(servers.our_router(*engines, "c8")), engines), "/ready")

    @cached_property
    def ours_lossless(self) -> Side:
        engines = self.ours.engines
        return _ready(Side(self.enter_context(servers.our_router(*engines, "none")), engines), "/ready")

    @cached_property
    def alone(self) -> Side:
        """Our prefill engine, asked directly: it answers by itself, and no frame flows."""
        return Side(self.ours.engines[0], self.ours.engines, split=False)

    @cached_property
    def stock(self) -> Side:
        return stock(self)

    def plain(self, chunk: int) -> Side:
        """Requests are alike, so taking turns spreads them evenly."""
        if chunk not in self._plain:
            stack = self._plain_servers
            stack.close()
            engines = _engines(stack, "plain", "--max-num-batched-tokens", str(chunk))
            router = servers.vllm_router(
                "--policy", "round_robin", "--worker-urls", *(e.url for e in engines)
            )
            self._plain = {chunk: _ready(Side(stack.enter_context(router), engines, split=False))}
        return self._plain[chunk]

    def unloaded(self, prompt_tokens: int, rounds: int) -> tuple[float, float]:
        """The seconds that one idle engine takes for such a prompt, and then for each token."""
        side = self.alone
        with side.trial(0):
            found = [load.stream(side.front, prompt, 8) for prompt in load.prompts(rounds, prompt_tokens)]
        gaps = [gap for timed in found for gap in timed.gaps]
        return statistics.median(timed.first for timed in found), statistics.median(gaps)


def stock(stack: contextlib.ExitStack, *args: str) -> Side:
    bootstrap = str(servers.free_port())
    prefill, decode = engines = _engines(stack, "stock", *args, VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap)
    router = servers.vllm_router(
        *("--vllm-pd-disaggregation", "--kv-connector", "mooncake"),
        *("--prefill", prefill.url, bootstrap, "--decode", decode.url),
    )
    return _ready(Side(stack.enter_context(router), engines))


def _engines(stack: contextlib.ExitStack, kind: servers.Kind, *args: str, **variables: str) -> list[Server]:
    engines = [
        stack.enter_context(servers.engine(kind, role, (*_ARGS, *args), **_DEV, **variables))
        for role in ("prefill", "decode")
    ]
    for engine in engines:
        engine.wait()
    return engines


def _ready(side: Side, path: str = "/health") -> Side:
    side.front.wait(path)
    load.arrive(side.front, [0, 0], 256, 4)  # an engine's first request is slow
    return side
