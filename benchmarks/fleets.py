"""The sides that are compared: two engines and a router each, on the same cores, with none pinned.

One runs at a time, so that no side's idle engines take memory or cycles from another's.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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

    @property
    def alone(self) -> "Side":
        """The prefill engine, asked directly: it answers by itself, and no KV flows."""
        return Side(self.engines[0], self.engines, split=False)

    def unloaded(self, prompt_tokens: int, rounds: int) -> tuple[float, float]:
        """The seconds that one idle engine takes for such a prompt, and then for each token."""
        side = self.alone
        with side.trial(0):
            found = [load.stream(side.front, prompt, 8) for prompt in load.prompts(rounds, prompt_tokens)]
        gaps = [gap for timed in found for gap in timed.gaps]
        return statistics.median(timed.first for timed in found), statistics.median(gaps)

    def _received(self) -> float:
        return self.engines[1].metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


@contextlib.contextmanager
def ours() -> Iterator[Side]:
    with pair() as engines, routed(engines, "c8") as side:
        yield side


def pair(*args: str) -> contextlib.AbstractContextManager[list[Server]]:
    """Our prefill and decode engines, with these flags of vLLM's."""
    return _engines("ours", *args)


@contextlib.contextmanager
def routed(engines: Sequence[Server], codec: str, split: str = "always") -> Iterator[Side]:
    """A router in front of our engines. The codec is the router's choice, so they can serve several."""
    with servers.our_router(*engines, codec, split) as router:
        yield _ready(Side(router, engines), "/ready")


@contextlib.contextmanager
def stock(*args: str) -> Iterator[Side]:
    bootstrap = str(servers.free_port())
    with _engines("stock", *args, VLLM_MOONCAKE_BOOTSTRAP_PORT=bootstrap) as engines:
        workers = ("--prefill", engines[0].url, bootstrap, "--decode", engines[1].url)
        with servers.vllm_router(
            "--vllm-pd-disaggregation", "--kv-connector", "mooncake", *workers
        ) as router:
            yield _ready(Side(router, engines))


@contextlib.contextmanager
def plain(chunk: int) -> Iterator[Side]:
    """Requests are alike, so taking turns spreads them evenly."""
    with _engines("plain", "--max-num-batched-tokens", str(chunk)) as engines:
        urls = [engine.url for engine in engines]
        with servers.vllm_router("--policy", "round_robin", "--worker-urls", *urls) as router:
            yield _ready(Side(router, engines, split=False))


@contextlib.contextmanager
def _engines(kind: servers.Kind, *args: str, **variables: str) -> Iterator[list[Server]]:
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(servers.engine(kind, role, (*_ARGS, *args), **_DEV, **variables))
            for role in ("prefill", "decode")
        ]
        for engine in engines:
            engine.wait()
        yield engines


def _ready(side: Side, path: str = "/health") -> Side:
    side.front.wait(path)
    load.arrive(side.front, [0, 0], 256, 4)  # an engine's first request is slow
    return side
