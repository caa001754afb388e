"""The router's CPU time to place one long prompt among 256 workers, against the JSON parse of that request.

It counts all that the router does because of placement: learning the prompt, the snapshot, the choice, the
claims and their end, and the reports in which two workers then store the prompt. Every cache is full, and
holds a part of the prompt. A stand-in on another thread gives a text's digests, so the call counts and a
worker's tokenizing does not.
"""

import asyncio
import json
import random
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import uvloop

from kvbaton.protocol import prefixes
from kvbaton.protocol.descriptor import PROTOCOL_VERSION, Compatibility, Descriptor, Prefixes, Role
from kvbaton.protocol.prefixes import STRIDE, Prompt, Update
from kvbaton.router.answering.choices import Choices
from kvbaton.router.formats import body, legs
from kvbaton.router.workers.directory import Directory
from kvbaton.router.workers.fleet import Fleet
from kvbaton.router.workers.member import Member
from kvbaton.router.workers.prompts import Prompts
from kvbaton.router.workers.roster import Listing
from kvbaton.router.workers.upstream import Upstream

WORKERS, TOKENS, CACHE_TOKENS, ROUNDS = 256, 100_000, 1 << 20, 100
SECRET, MODEL = b"benchmark", "model"
WORDS = (" the", " run", " one", " lap", " and", " win", " its", " leg")  # a token each
STEPS = ("prompt", "snapshot", "choice", "claims", "reports")

Seconds = dict[str, list[float]]


@contextmanager
def renderer(prompt: Prompt) -> Iterator[str]:
    answer = msgspec.json.encode(prompt)

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(answer), answer))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def enrol(fleet: Fleet, url: str, known: Prefixes, rng: random.Random) -> None:
    same = Compatibility(PROTOCOL_VERSION, MODEL, "", "", "")
    for number in range(WORKERS):
        role: Role = "decode" if number % 2 else "prefill"
        engine = ("", 1, "tcp", "", "bfloat16", 128, 2 * TOKENS, 1 << 17)
        member = fleet.members[str(number)] = Member(Listing(str(number), role, url))
        member.answered(Descriptor(role, "boot", same, ("",), True, *engine, prefixes=known))
        load = member.loads[0]
        load.inflight, load.backlog, load.window = rng.randint(4, 8), rng.randrange(TOKENS), 100
        load.reported(CACHE_TOKENS // 2)


def fill(fleet: Fleet, prompt: Prompt, rng: random.Random) -> None:
    for name in fleet.members:
        part = prompt.digests[: rng.randrange(1, len(prompt.digests))]
        digests = [*part, *(rng.getrandbits(64) for _ in range(CACHE_TOKENS // STRIDE - len(part)))]
        if prompt.is_text:
            fleet.index.expect((name, 0), msgspec.structs.replace(prompt, digests=digests))(True)
        else:
            fleet.index.replace((name, 0), digests)


async def measure(fields: dict[str, object], known: Prefixes, url: str) -> Seconds:
    seconds: Seconds = defaultdict(list)
    rng, data = random.Random(0), json.dumps({"model": MODEL, **fields}).encode()

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        began = time.thread_time()
        yield
        seconds[step].append(time.thread_time() - began)

    upstream = Upstream(SECRET)
    fleet, prompts = Fleet(upstream, SECRET), Prompts(upstream, SECRET)
    choices = Choices(fleet, Directory(fleet, upstream), splits=True)
    request = legs.Request(legs.COMPLETIONS_PATH, body.parse(data), {})
    enrol(fleet, url, known, rng)
    async with upstream:
        fill(fleet, await prompts.of(request, fleet.members.values()), rng)
        for _ in range(ROUNDS):
            parsers: dict[str, Callable[[bytes], object]] = {
                "json": json.loads,
                "msgspec": msgspec.json.decode,
            }
            for name, parse in parsers.items():
                with timed(name):
                    parse(data)
            with timed("prompt"):
                prompt = await prompts.of(request, fleet.members.values())
            assert prompt.is_text == (known == "guessed")
            with timed("snapshot"):
                workers = choices.candidates(request.fields, prompt)
            assert sum(worker.held > 0 for worker in workers) == WORKERS
            with timed("choice"):
                pair = choices.pair(workers, (), None, None)
            assert pair
            with timed("claims"), ExitStack() as scope:
                for worker in (pair.prefill, pair.decode):
                    fleet.claim(worker, scope, computes=worker is pair.prefill).result()
            evicted = [rng.getrandbits(64) for _ in prompt.digests]
            line = msgspec.json.encode(Update(0, 1, 0, 0, prompt.digests, evicted))
            with timed("reports"):
                for worker in (pair.prefill, pair.decode) if known == "reported" else ():
                    update = msgspec.json.decode(line, type=Update)
                    fleet.index.removed((worker.id, 0), update.removed)
                    fleet.index.stored((worker.id, 0), update.stored)
    return seconds


def main() -> None:
    rng = random.Random(0)
    ids, text = rng.choices(range(1 << 17), k=TOKENS), "".join(rng.choices(WORDS, k=TOKENS))
    cases: dict[str, tuple[object, Prefixes]] = {
        "token ids": (ids, "reported"),
        "text": (text, "reported"),
        "text, no events": (text, "guessed"),
    }
    print(f"Median ms of CPU in {ROUNDS} rounds, and their sum against each parser's time for the body")
    print(f"{'':16}", *(f"{step:>8}" for step in (*STEPS, "sum")), f"{'json.loads':>16} {'msgspec':>16}")
    with renderer(prefixes.of_tokens(SECRET, ids)) as url:
        for name, (prompt, known) in cases.items():
            with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
                seconds = runner.run(measure({"prompt": prompt}, known, url))
            took = {step: 1000 * statistics.median(each) for step, each in seconds.items()}
            took["sum"] = sum(took[step] for step in STEPS)
            ratios = (f"{took['sum'] / took[each]:6.1f} x {took[each]:7.3f}" for each in ("json", "msgspec"))
            print(f"{name:16}", *(f"{took[step]:8.3f}" for step in (*STEPS, "sum")), *ratios)


if __name__ == "__main__":
    main()
