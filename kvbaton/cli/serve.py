"""The whole system on this machine: engines as children, and the router in this process."""

import contextlib
import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import aiohttp

from kvbaton.cli import local, logs, report, watch
from kvbaton.cli.addresses import LOOPBACK, address_of, reserve, reserve_engine, url_of
from kvbaton.cli.admission import Admission
from kvbaton.cli.cache import with_scales
from kvbaton.cli.devices import deal_devices
from kvbaton.cli.engine import command
from kvbaton.cli.lifetime import first_of, run_until_stopped
from kvbaton.cli.machine import this_machine
from kvbaton.cli.opening import open_for_use
from kvbaton.cli.preflight import preflight
from kvbaton.cli.supervisor import Engine, Supervisor
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.routes import SECRET_VARIABLE
from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving
from kvbaton.spec.cache import UNREAD, Checkpoint
from kvbaton.spec.connector import connector_ports
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import launch


def serve(spec: Spec, *, host: str, port: int, api_key: str | None, api_key_file: Path | None) -> None:
    with contextlib.ExitStack() as sockets:
        front = sockets.enter_context(reserve(host, port))
        front.listen()  # claims the port now, so that a second `serve` is refused at once
        local.check_front_door(spec, address_of(front)[0], keyed=bool(api_key or api_key_file))
        spec = local.at_fixed_size(local.without_cluster(spec))
        for role in spec.roles:
            spec = local.on_one_node(spec, role)
        envs = {role: local.environment(spec, role) for role in spec.roles}
        with contextlib.ExitStack() as trial:
            _plan(spec, envs, {}, trial)  # whatever it refuses, it refuses before a calibration
        found = preflight(spec, envs)
        devices = deal_devices(spec, envs)
        spec, found["decode"] = with_scales(spec, found["decode"], envs["decode"], calibrate=True)
        engines = [
            replace(engine, env={**engine.env, **own})
            for engine, own in zip(_plan(spec, envs, found, sockets), devices, strict=True)
        ]
        os.environ.update(spec.router_env)  # only now, since the engines have variables of their own
        run_until_stopped(_supervise(spec, engines, front, api_key, api_key_file))


def _plan(
    spec: Spec,
    envs: Mapping[Role, Mapping[str, str]],
    checkpoints: Mapping[Role, Checkpoint],
    sockets: contextlib.ExitStack,
) -> list[Engine]:
    ranks = sum(spec.workers(role).replicas * spec.ranks(role) for role in spec.roles)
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
            argv, whole_env = command(replace(plan, env={**env, **plan.env}))
            engines.append(Engine(f"{role}-{index}", role, url_of(bound), argv, whole_env, stall_seconds))
    return engines


async def _supervise(
    spec: Spec, engines: list[Engine], front: socket.socket, api_key: str | None, api_key_file: Path | None
) -> None:
    secret = secrets.token_hex(32)
    # Any key of the file may be gone by the time that a restarted worker is probed.
    own_key = api_key or (secrets.token_hex(32) if api_key_file else None)
    config = RouterConfig(
        prefill=tuple(engine.url for engine in engines if engine.role == "prefill"),
        decode=tuple(engine.url for engine in engines if engine.role == "decode"),
        codec=spec.kv_transfer.codec,
        split=spec.router.split,
        max_queue=spec.router.max_queue,
        api_key=own_key,
        api_key_file=api_key_file,
        secret=secret.encode(),
    )
    folder = Path(tempfile.mkdtemp(prefix="kvbaton-"))
    files = {engine.id: folder / f"{engine.id}.log" for engine in engines}
    files["router"] = folder / "router.log"
    logs.send_log_to(logging.FileHandler(files["router"]))
    report.say("\n  ".join([f"Loading {spec.model}. Logs:", *map(str, files.values())]))

    async with contextlib.AsyncExitStack() as stack:
        workers = {}
        for engine in engines:
            signed = replace(engine, env={**engine.env, SECRET_VARIABLE: secret})
            workers[engine.id] = await stack.enter_async_context(Supervisor(signed, files[engine.id]))
        for worker in workers.values():
            stack.callback(worker.stop)  # all together, before any is waited for
        url = url_of(front)
        router = await stack.enter_async_context(serving(config, front))
        headers = {"Authorization": f"Bearer {own_key}"} if own_key else {}
        # The router bounds a probe's time itself.
        session = aiohttp.ClientSession(url, headers=headers, timeout=aiohttp.ClientTimeout())
        admission = Admission(router.fleet, await stack.enter_async_context(session), spec.kv_transfer.codecs)
        await first_of(
            *(worker.watch_first_start() for worker in workers.values()),
            open_for_use(url, config, admission, workers, folder),
        )
        await first_of(*(worker.keep(admission, paired=bool(config.prefill)) for worker in workers.values()))
