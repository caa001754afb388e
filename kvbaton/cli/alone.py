"""One component by itself: what a pod runs, and what someone without Kubernetes starts on each host."""

import asyncio
import ipaddress
import logging
import os
import socket
import sys

from kvbaton.cli import report
from kvbaton.cli.addresses import address_of, reserve, url_of
from kvbaton.cli.engine import command
from kvbaton.cli.lifetime import run_until_stopped
from kvbaton.cli.machine import this_machine
from kvbaton.cli.preflight import preflight
from kvbaton.cli.worker import running
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.protocol.routes import SECRET_VARIABLE, deployment_secret
from kvbaton.router.config import RouterConfig
from kvbaton.router.server import serving
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Launch, launch


def run_worker(spec: Spec, role: Role, *, host: str, port: int) -> None:
    with reserve(host, port) as bound:
        address, port = address_of(bound)
        machine = this_machine(spec.workers(role).tensor_parallel)
        plan = launch(spec, role, host=address, port=port, machine=machine)
        reserve(plan.env["VLLM_HOST_IP"], 0).close()  # the control sockets will bind it
        preflight(spec, [role])
        _warn_without_secret(address)
        if os.environ.get("VLLM_API_KEY"):
            report.complain("warning", "workers ignore VLLM_API_KEY: only the router checks clients' keys")
        report.say(f"Loading {spec.model} for {role} at {url_of(bound)}")
        run_until_stopped(_work(role, plan))


async def _work(role: Role, plan: Launch) -> None:
    async with running(*command(plan), sys.stdout.buffer) as worker:
        raise KvbatonError(f"{role} stopped: {await worker.ended()}")


def run_router(config: RouterConfig, *, host: str, port: int) -> None:
    with reserve(host, port) as front:
        _warn_without_secret(address_of(front)[0])
        report.send_log_to(logging.StreamHandler())
        run_until_stopped(_route(config, front))


async def _route(config: RouterConfig, front: socket.socket) -> None:
    url = url_of(front)
    async with serving(config, front):
        report.say(f"Routing at {url}/v1 until Ctrl-C. The workers' states: {url}/fleet")
        await asyncio.Future()


def _warn_without_secret(address: str) -> None:
    if not deployment_secret() and not ipaddress.ip_address(address).is_loopback:
        report.complain(
            "warning",
            f"{SECRET_VARIABLE} is not set, so anyone who can reach a worker can claim or cancel its "
            "hand-overs: set it to one random value for the router and all workers",
        )
