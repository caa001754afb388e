"""What `kvbaton bench` does: meet every server, load each in turn, and report."""

import asyncio
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import uvloop

from kvbaton.bench import dialect, workload
from kvbaton.bench.dialect import Dialect
from kvbaton.bench.generator import Generator
from kvbaton.bench.outcome import Outcome, count_of
from kvbaton.bench.report import Offered, Report, Result, rows, warnings
from kvbaton.bench.summary import summarize
from kvbaton.capacity.trace import Trace
from kvbaton.cli.client import Client, RefusedError
from kvbaton.cli.report import complain, plain, progress, say, say_json, say_table
from kvbaton.errors import KvbatonError

_PICTURES = (".png", ".svg", ".pdf")
_LONGEST_PROMPT = 10**7


@dataclass(frozen=True)
class Settings:
    limits_ms: Mapping[str, float]
    key: str | None
    model: str | None
    context: int | None
    chat: bool
    timeout: float
    plot: Path | None
    as_json: bool


class _Model(msgspec.Struct):
    id: str
    max_model_len: object = None
    parent: object = None  # of a LoRA adapter, which lists no length of its own


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Server:
    client: Client
    dialect: Dialect
    context: int | None  # tokens of a prompt and its answer, where it says


async def meet(client: Client, model: str | None, *, chat: bool = False, timeout: float) -> Server:
    """The client is open. This costs the server one short answer."""
    try:
        listed = (await client.get("/v1/models", _Models)).data
    except RefusedError as error:
        if error.status not in (404, 405, 501):
            raise
        listed = []
    if model is None and not listed:
        raise KvbatonError(f"{client.url} lists no model at /v1/models: check the URL, or give --model")
    name = model or listed[0].id
    try:
        found = await dialect.find(client.session, client.url, name, chat=chat, timeout=timeout)
    except dialect.NotServedError as error:
        if error.status in (401, 403) or 300 <= error.status < 400:
            raise client.refused(error.path, error.status, b"") from None
        names = [each.id for each in listed]
        hint = f": give --model one of {', '.join(names[:10])[:500]}" if names and name not in names else ""
        raise KvbatonError(
            f"{client.url}{error.path} does not serve a short request ({error}){hint}"
        ) from None
    names_of_it = [name, *(each.parent for each in listed if each.id == name)]
    lengths = (
        count_of(each.max_model_len, least=2) for of in names_of_it for each in listed if each.id == of
    )
    return Server(client, found, next(filter(None, lengths), None))


def compare(urls: Sequence[str], load: Trace, settings: Settings) -> int:
    """Returns the exit status."""
    clients = [Client(url, settings.key) for url in urls]
    if settings.plot:
        _check_plot(settings.plot)
    session = _Session(load, settings)
    uvloop.run(session.run(clients))
    if runs := [(server, outcomes) for server, outcomes in session.runs if outcomes]:
        report = Report(session.offered, settings.limits_ms, bool(session.signal), [])
        for server, outcomes in runs:
            summary = summarize(outcomes, session.load.arrivals, settings.limits_ms)
            form = server.dialect
            report.servers.append(Result(server.client.url, form.model, form.path, form.ignore_eos, summary))
        try:  # the plot first, so that it is kept whatever becomes of standard output
            if settings.plot:
                _draw(settings.plot, report, [outcomes for _, outcomes in runs])
        finally:
            _show(report, settings.as_json)
    if session.signal:
        return 128 + session.signal
    for url in (idle := [each.url for each in report.servers if not each.results.completed]):
        complain("error", f"{url} completed no request")
    return 1 if idle else 0


class _Session:
    def __init__(self, load: Trace, settings: Settings) -> None:
        self.load, self._settings = load, settings
        self.offered = Offered.of(load)
        self.runs: list[tuple[Server, list[Outcome]]] = []
        self.signal = 0  # that stopped it

    async def run(self, clients: Sequence[Client]) -> None:
        work = asyncio.create_task(self._work(clients))

        def stop(number: int) -> None:
            if not self.signal:
                self.signal = number
                work.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with contextlib.suppress(asyncio.CancelledError):
            await work

    async def _work(self, clients: Sequence[Client]) -> None:
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            # All before any load, so that a slip in the last URL does not show after the first one's hour.
            servers = []
            for client in clients:
                await stack.enter_async_context(client)
                with progress(f"{client.url}, one short request", None):
                    server = await meet(client, settings.model, chat=settings.chat, timeout=settings.timeout)
                servers.append(server)
            self._fit(settings.context or min(filter(None, (each.context for each in servers)), default=None))
            for server in servers:
                await self._offer(server)

    async def _offer(self, server: Server) -> None:
        url, warned = server.client.url, False

        def ended(one: Outcome) -> None:
            nonlocal warned
            step()
            if one.state == "failed" and not warned:  # now, since the report may be an hour away
                warned = True
                complain("warning", f"{url}: a request failed, and the run goes on: {one.error}")

        route, timeout = url + server.dialect.path, self._settings.timeout
        generator = Generator(server.client.session, route, timeout=timeout, on_end=ended)
        self.runs.append((server, generator.outcomes))
        print(f"Sending {url} {self.offered.pace}.", file=sys.stderr, flush=True)
        with progress(url, self.offered.requests) as step:
            await generator.run(server.dialect.requests(self.load))

    def _fit(self, context: int | None) -> None:
        whole = self.load
        if context:
            self.load = workload.fitted(whole, context)
        self.offered = Offered.of(self.load, whole)
        if cut := self.offered.cut:
            complain(
                "warning", f"{cut:,} of {len(whole.arrivals):,} requests are cut to fit {context:,} tokens"
            )
        if (longest := max(each.prompt_tokens for each in self.load.arrivals)) > _LONGEST_PROMPT:
            raise KvbatonError(
                f"a prompt has {longest:,} tokens, over {_LONGEST_PROMPT:,}: give --max-model-len"
            )


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        say_json(report)
    else:
        for line in report.headlines():
            say(plain(line))
        say_table(["", *(f">{each.url}" for each in report.servers)], rows(report))
    for warning in warnings(report):
        complain("warning", warning)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise KvbatonError(f"--plot is {path}: give a file that ends in {', '.join(_PICTURES)}")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise KvbatonError(f"cannot write {path}: give --plot a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise KvbatonError(f"cannot write {path}: give --plot a file that may be written")
    try:
        importlib.import_module("kvbaton.bench.plot")
    except ImportError as error:
        raise KvbatonError(f"--plot needs matplotlib ({error}): install kvbaton's `plot` extra") from None


def _draw(path: Path, report: Report, outcomes: Sequence[Sequence[Outcome]]) -> None:
    from kvbaton.bench.plot import draw

    runs = list(zip((each.url for each in report.servers), outcomes, strict=True))
    title = "\n".join(map(plain, report.headlines()))
    try:
        draw(path, title, runs, report.limits_ms)
    except OSError as error:
        raise KvbatonError(f"cannot write {path}: {error.strerror}") from None
