"""The first start of `serve`: wait for the workers, prove the hand-over, and tell the user."""

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp

from kvbaton.cli import report
from kvbaton.cli.admission import POLL_SECONDS, Admission
from kvbaton.cli.supervisor import Supervisor
from kvbaton.errors import KvbatonError
from kvbaton.router.config import RouterConfig

_DYING_SECONDS = 20.0  # from a fault in an engine until the last of its processes is gone


async def open_for_use(
    url: str, config: RouterConfig, admission: Admission, workers: Mapping[str, Supervisor], logs: Path
) -> None:
    """`url` is the router's."""
    await _wait_until_ready(admission, workers)
    try:
        for prefill, decode in _covering_pairs(len(config.prefill), len(config.decode)):
            for probe in await admission.probe(prefill, decode):
                report.say(report.hand_over(probe))
        async with aiohttp.request("GET", f"{config.decode[0]}/v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        question = await _question(config.decode[0], model)
    except (KvbatonError, aiohttp.ClientError) as error:
        # A probe is an engine's first real work. If that killed it, its own cause is the one to tell.
        if not all(await asyncio.gather(*map(_is_healthy, config.prefill + config.decode))):
            await asyncio.sleep(_DYING_SECONDS)
        raise KvbatonError(f"{error} (logs: {logs})") from None
    if config.split == "auto" and not admission.decode_runs_whole():
        why = "with their engines' settings, decode workers cannot prefill"
        report.complain("warning", f"split is auto, but every request will be split: {why}")
    report.say(f"Serving {model} at {url}/v1 until Ctrl-C. Try it:")
    if file := config.api_key_file:
        report.say(f"{report.curl_line(url, model, question, keyed=False)} {_first_key_header(file)}")
    else:
        report.say(report.curl_line(url, model, question, keyed=bool(config.api_key)))


def _first_key_header(file: Path) -> str:
    """The user's shell reads the key, since output ends up in logs."""
    first = f"tr -cd '[:graph:]\\n' <{shlex.quote(str(file.absolute()))} | grep -m1 '^[^#]'"
    return f'-H "Authorization: Bearer $({first})"'


async def _wait_until_ready(admission: Admission, workers: Mapping[str, Supervisor]) -> None:
    with report.Loading(workers) as loading:
        while True:
            ready = {name: admission.answers(name) for name in workers}
            for name, worker in workers.items():
                loading.show(name, report.READY if ready[name] else worker.stage)
            if all(ready.values()):
                return
            await asyncio.sleep(POLL_SECONDS)


def _covering_pairs(prefill: int, decode: int) -> Sequence[tuple[str, str]]:
    """The fewest pairs in which every worker takes part."""
    if not prefill:
        return []
    return [(f"prefill-{n % prefill}", f"decode-{n % decode}") for n in range(max(prefill, decode))]


async def _is_healthy(worker_url: str) -> bool:
    try:
        async with aiohttp.request(
            "GET", f"{worker_url}/health", timeout=aiohttp.ClientTimeout(5)
        ) as response:
            return response.ok
    except (aiohttp.ClientError, TimeoutError):
        return False


async def _question(worker_url: str, model: str) -> Mapping[str, object]:
    """A request to suggest. A base model has no chat template, and an engine may have no tokenizer."""
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    for question in (chat, {"prompt": "The capital of France is"}):
        body = {"model": model, **question}
        async with aiohttp.request("POST", f"{worker_url}/tokenize", json=body) as response:
            if response.ok:
                return question
    return {"prompt": [1, 2, 3], "return_token_ids": True}
