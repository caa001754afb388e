"""The whole system on this machine: engines as children, and the router in this process."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import aiohttp
import msgspec

from kvbaton.cli import local, report, watch
from kvbaton.cli.addresses import LOOPBACK, address_of, reserve, reserve_engine, url_of
from kvbaton.cli.cache import with_scales
from kvbaton.cli.devices import deal_devices
from kvbaton.cli.engine import command
from kvbaton.cli.lifetime import first_of, run_until_stopped
from kvbaton.cli.machine import this_machine
from kvbaton.cli.preflight import preflight
from kvbaton.cli.worker import Worker, running
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.probe import ProbeResult
from kvbaton.protocol.routes import SECRET_VARIABLE
from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving
from kvbaton.spec.cache import UNREAD, Checkpoint
from kvbaton.spec.connector import connector_ports
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Launch, launch

_POLL_SECONDS = 0.25
_DYING_SECONDS = 20.0  # from a fault in an engine until the last of its processes is gone


@dataclass(frozen=True)
class _Engine:
    id: str  # as the router will name it
    role: Role
    url: str
    launch: Launch
    stall_seconds: int


def serve(spec: Spec, *, host: str, port: int, api_key: str | None) -> None:
    with contextlib.ExitStack() as sockets:
        front = sockets.enter_context(reserve(host, port))
        front.listen()  # claims the port now, so that a second `serve` is refused at once
        local.check_front_door(spec, address_of(front)[0], api_key)
        spec = local.without_cluster(spec)
        for role in spec.roles:
            spec = local.on_one_node(spec, role)
        envs = {role: local.environment(spec, role) for role in spec.roles}
        with contextlib.ExitStack() as trial:
            _plan(spec, envs, {}, trial)  # whatever it refuses, it refuses before a calibration
        found = preflight(spec, envs)
        devices = deal_devices(spec, envs)
        spec, found["decode"] = with_scales(spec, found["decode"], envs["decode"], calibrate=True)
        engines = [
            replace(engine, launch=replace(engine.launch, env={**engine.launch.env, **own}))
            for engine, own in zip(_plan(spec, envs, found, sockets), devices, strict=True)
        ]
        run_until_stopped(_supervise(spec, engines, front, api_key))


def _plan(
    spec: Spec,
    envs: Mapping[Role, Mapping[str, str]],
    checkpoints: Mapping[Role, Checkpoint],
    sockets: contextlib.ExitStack,
) -> list[_Engine]:
    ranks = sum(each.replicas * each.ranks for each in map(spec.workers, spec.roles))
    engines, taken = [], set[int]()
    for role, env in envs.items():
        machine = this_machine(ranks, env={**os.environ, **env})
        stall_seconds = watch.stall_seconds({**os.environ, **env})
        for index in range(spec.workers(role).replicas):
            bound = reserve_engine(LOOPBACK, 0, partial(connector_ports, spec, role), taken, sockets)
            plan = launch(
                spec,
                role,
                host=LOOPBACK,
                port=address_of(bound)[1],
                machine=machine,
                checkpoint=checkpoints.get(role, UNREAD),
            )
            plan = replace(plan, env={**env, **plan.env})
            engines.append(_Engine(f"{role}-{index}", role, url_of(bound), plan, stall_seconds))
    return engines


async def _supervise(spec: Spec, engines: list[_Engine], front: socket.socket, api_key: str | None) -> None:
    secret = secrets.token_hex(32)
    config = RouterConfig(
        prefill=tuple(engine.url for engine in engines if engine.role == "prefill"),
        decode=tuple(engine.url for engine in engines if engine.role == "decode"),
        codec=spec.kv_transfer.codec,
        split=spec.router.split,
        api_key=api_key,
        secret=secret.encode(),
    )
    folder = Path(tempfile.mkdtemp(prefix="kvbaton-"))
    logs = {engine.id: folder / f"{engine.id}.log" for engine in engines}
    logs["router"] = folder / "router.log"
    report.send_log_to(logging.FileHandler(logs["router"]))
    report.say("\n  ".join([f"Loading {spec.model}. Logs:", *map(str, logs.values())]))

    async with contextlib.AsyncExitStack() as stack:
        workers: dict[str, Worker] = {}
        for engine in engines:
            argv, env = command(engine.launch)
            log = stack.enter_context(logs[engine.id].open("wb"))
            workers[engine.id] = await stack.enter_async_context(
                running(argv, {**env, SECRET_VARIABLE: secret}, log)
            )
        for worker in workers.values():
            stack.callback(worker.stop)  # all together, before any is waited for
        url = url_of(front)
        await stack.enter_async_context(serving(config, front))
        await first_of(
            _open(url, config, workers, folder),
            *(_watch(engine, workers[engine.id], logs[engine.id]) for engine in engines),
        )


async def _watch(engine: _Engine, worker: Worker, log: Path) -> None:
    async def stuck() -> str:
        await watch.until_up(engine.url)
        return await watch.until_stuck(engine.url, engine.role, engine.stall_seconds)

    raise KvbatonError(f"{engine.id} stopped: {await first_of(worker.ended(), stuck())} (its log: {log})")


async def _open(url: str, config: RouterConfig, workers: Mapping[str, Worker], logs: Path) -> None:
    """Wait for the workers, prove the hand-over, tell the user, and stay."""
    headers = {"Authorization": f"Bearer {config.api_key}"} if config.api_key else {}
    # The router bounds a probe's time itself.
    async with aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout()) as router:
        await _wait_until_ready(router, workers, logs)
        try:
            for prefill, decode in _covering_pairs(len(config.prefill), len(config.decode)):
                report.say(report.hand_over(await _probe(router, prefill, decode)))
            async with router.get("/v1/models", raise_for_status=True) as response:
                model = (await response.json())["data"][0]["id"]
            chat = await _can_chat(config.decode[0], model)
        except (KvbatonError, aiohttp.ClientError) as error:
            # A probe is an engine's first real work. If that killed it, its own cause is the one to tell.
            if not all(await asyncio.gather(*map(_is_healthy, config.prefill + config.decode))):
                await asyncio.sleep(_DYING_SECONDS)
            raise KvbatonError(f"{error} (logs: {logs})") from None
    report.say(f"Serving {model} at {url}/v1 until Ctrl-C. Try it:")
    report.say(report.curl_line(url, model, chat=chat, keyed=bool(config.api_key)))
    await asyncio.Future()


async def _wait_until_ready(router: aiohttp.ClientSession, workers: Mapping[str, Worker], logs: Path) -> None:
    with report.Loading(workers) as loading:
        while True:
            async with router.get("/fleet") as response:
                states = {each["id"]: each["state"] for each in (await response.json())["workers"]}
            for name, state in states.items():
                if state == "misconfigured":
                    raise KvbatonError(f"the router cannot use {name}: {logs}/router.log says why")
                loading.show(name, state if state == report.READY else workers[name].stage)
            if set(states.values()) == {report.READY}:
                return
            await asyncio.sleep(_POLL_SECONDS)


def _covering_pairs(prefill: int, decode: int) -> Sequence[tuple[str, str]]:
    """The fewest pairs in which every worker takes part."""
    if not prefill:
        return []
    return [(f"prefill-{n % prefill}", f"decode-{n % decode}") for n in range(max(prefill, decode))]


async def _probe(router: aiohttp.ClientSession, prefill: str, decode: str) -> ProbeResult:
    async with router.post("/probe", json={"prefill": prefill, "decode": decode}) as response:
        if not response.ok:
            raise KvbatonError(f"the probe {prefill} -> {decode} could not run: {await response.text()}")
        probe = msgspec.json.decode(await response.read(), type=ProbeResult)
    if probe.verdict != "pass":
        raise KvbatonError(f"the hand-over {prefill} -> {decode} failed: {probe.reason}")
    return probe


async def _is_healthy(worker_url: str) -> bool:
    try:
        async with aiohttp.request(
            "GET", f"{worker_url}/health", timeout=aiohttp.ClientTimeout(5)
        ) as response:
            return response.ok
    except (aiohttp.ClientError, TimeoutError):
        return False


async def _can_chat(worker_url: str, model: str) -> bool:
    """A base model has no chat template, so the request that we suggest must be a completion."""
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    async with aiohttp.request("POST", f"{worker_url}/tokenize", json=body) as response:
        return response.ok
