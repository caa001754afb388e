"""Runs `verify`: has a router probe its pairs, and prints what was found.

Pairs are first checked several at a time, since a cut link takes a whole lease to fail. Those that pass are
then timed apart from that, since transfers that share a wire would spoil each other's figures.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence, Set

from msgspec.structs import replace
from rich.text import Text

from kvbaton.cli import report
from kvbaton.cli.client import Client, RefusedError
from kvbaton.cli.findings import Pair, Report, Row, choose, conclude, rate, row_of
from kvbaton.errors import KvbatonError
from kvbaton.protocol.probe import CANDIDATES_PATH, PROBE_PATH, Candidates, ProbeResult
from kvbaton.protocol.transfer import Codec

CHECKS_AT_ONCE = 16
_PROBE_SECONDS = 200  # beyond the router's own deadline
# With the ids that `serve` gives, these fit 80 columns.
_HEADERS = ("PREFILL", "DECODE", "TRANSPORT", ">BANDWIDTH", ">NEEDED", ">ERROR", ">GAP", "VERDICT")
_STYLES = {"pass": "green", "slow": "yellow", "skip": "yellow", "fail": "bold red"}


def run_verify(
    url: str, key: str | None, only: Collection[str], *, timed_at_once: int, as_json: bool
) -> None:
    found = asyncio.run(verify(Client(url, key), only, timed_at_once))
    if as_json:
        report.say_json(found)
    else:
        _show(found)
    if found.reason:
        raise KvbatonError(found.reason)


async def verify(client: Client, only: Collection[str], timed_at_once: int) -> Report:
    """With `timed_at_once` at 0, no link is timed. A run that is cut short reports what it has."""
    async with client:
        fleet = await _candidates(client)
        pairs, unpaired = choose(fleet, only)
        nodes = {each.id: each.node or each.id for each in fleet.workers}
        rows = {pair: Row(*pair, "skip") for pair in pairs}

        async def check(pair: Pair) -> None:
            for codec in fleet.codecs if fleet.splits else fleet.codecs[:1]:
                row = await _probe(client, pair, codec, timed=False)
                if row.verdict != "pass":
                    if codec != fleet.codecs[0]:
                        row = replace(row, reason=f"only with codec {codec}, {row.reason}")
                    break
            rows[pair] = row

        async def time(pair: Pair) -> None:
            rows[pair] = await _probe(client, pair, fleet.codecs[-1], timed=True)

        after, cut_short = fleet, None
        try:
            await _each("Checking", check, pairs, CHECKS_AT_ONCE, lambda pair: set(filter(None, pair)))
            if timed_at_once:
                sound = [pair for pair, row in rows.items() if row.verdict == "pass" and row.bytes_per_second]
                await _each("Timing", time, sound, timed_at_once, lambda pair: {nodes[n] for n in pair if n})
            after = await _candidates(client)
        except KvbatonError as error:
            cut_short = str(error)
        except asyncio.CancelledError:  # as asyncio delivers Ctrl-C
            cut_short = "it was interrupted"
        return conclude([*unpaired, *rows.values()], fleet, after, cut_short)


async def _candidates(client: Client) -> Candidates:
    try:
        return await client.get(CANDIDATES_PATH, Candidates)
    except RefusedError as error:
        if error.status != 404:
            raise
        raise KvbatonError(
            f"{client.url} has no {CANDIDATES_PATH}: give the URL of a kvbaton router, not of an engine"
        ) from None


async def _probe(client: Client, pair: Pair, codec: Codec, *, timed: bool) -> Row:
    asked = {"prefill": pair[0], "decode": pair[1], "codec": codec, "timed": timed}
    try:
        return row_of(await client.post(PROBE_PATH, asked, ProbeResult, _PROBE_SECONDS))
    except RefusedError as error:  # a worker that has left, or a gateway that would not wait
        return Row(*pair, "fail", f"the probe could not run: {error}")


async def _each(
    what: str,
    work: Callable[[Pair], Awaitable[None]],
    pairs: Sequence[Pair],
    at_once: int,
    needs: Callable[[Pair], Set[str]],
) -> None:
    """No two run together that need the same thing."""
    waiting = {pair: needs(pair) for pair in pairs}
    running: dict[asyncio.Future[None], Set[str]] = {}
    with report.progress(what, len(pairs)) as step:
        try:
            while waiting or running:
                taken = set[str]().union(*running.values())
                free = (pair for pair, needed in waiting.items() if taken.isdisjoint(needed))
                if len(running) < at_once and (pair := next(free, None)):
                    running[asyncio.ensure_future(work(pair))] = waiting.pop(pair)
                    continue
                for task in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
                    del running[task]
                    step()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)


def _show(found: Report) -> None:
    if found.pairs:
        report.say_table(_HEADERS, map(_cells, found.pairs))
        report.say("")
    lines = [f"{row.verdict}: {row.name}: {row.reason}" for row in found.pairs if row.reason]
    lines += [f"warning: {each}" for each in found.warnings] + [f"note: {each}" for each in found.notes]
    if found.pairs:
        verdicts: list[str] = [row.verdict for row in found.pairs]
        passed, failed, skipped = map(verdicts.count, ("pass", "fail", "skip"))
        lines.append(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    for line in lines:
        report.say(report.plain(line))


def _cells(row: Row) -> list[str | Text]:
    return [
        *(each or "-" for each in (row.prefill, row.decode, row.transport)),
        ">" * row.at_least + rate(row.bytes_per_second),
        rate(row.prefill_bytes_per_second),
        "-" if row.codec_error is None else f"{row.codec_error:.2%}",
        "-" if row.logprob_gap is None else f"{row.logprob_gap:.3f}",
        Text("pass, slow", _STYLES["slow"]) if row.is_slow else Text(row.verdict, _STYLES[row.verdict]),
    ]
