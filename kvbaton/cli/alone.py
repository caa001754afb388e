"""One worker by itself: what its pod runs, and what someone without Kubernetes starts on each host."""

import os
import sys

from kvbaton.cli import report
from kvbaton.cli.addresses import address_of, reserve, url_of
from kvbaton.cli.engine import command
from kvbaton.cli.lifetime import run_until_stopped
from kvbaton.cli.machine import this_machine
from kvbaton.cli.preflight import preflight
from kvbaton.cli.secret import warn_without_secret
from kvbaton.cli.worker import running
from kvbaton.errors import KvbatonError
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Launch, launch


def run_worker(spec: Spec, role: Role, *, host: str, port: int) -> None:
    with reserve(host, port) as bound:
        address, port = address_of(bound)
        machine = this_machine(spec.workers(role).tensor_parallel)
        plan = launch(spec, role, host=address, port=port, machine=machine)
        reserve(plan.env["VLLM_HOST_IP"], 0).close()  # the control sockets will bind it
        preflight(spec, [role])
        warn_without_secret(address)
        if os.environ.get("VLLM_API_KEY"):
            report.complain("warning", "workers ignore VLLM_API_KEY: only the router checks clients' keys")
        report.say(f"Loading {spec.model} for {role} at {url_of(bound)}")
        run_until_stopped(_work(role, plan))


async def _work(role: Role, plan: Launch) -> None:
    async with running(*command(plan), sys.stdout.buffer) as worker:
        raise KvbatonError(f"{role} stopped: {await worker.ended()}")
