"""One worker by itself: what its pod runs, and what someone without Kubernetes starts on each host."""

import contextlib
import ipaddress
import os
import socket
import sys
import traceback
from dataclasses import dataclass
from functools import partial

from kvbaton.cli import report, watch
from kvbaton.cli.addresses import address_of, reserve, reserve_engine, url_of
from kvbaton.cli.cache import with_scales
from kvbaton.cli.control import controlling
from kvbaton.cli.engine import command
from kvbaton.cli.group.follower import Follower
from kvbaton.cli.group.leader import Leader
from kvbaton.cli.group.lifeline import Terms
from kvbaton.cli.group.node import Node
from kvbaton.cli.interfaces import peer_address
from kvbaton.cli.lifetime import run_until_stopped
from kvbaton.cli.machine import this_machine
from kvbaton.cli.preflight import preflight
from kvbaton.cli.secret import warn_without_secret
from kvbaton.cli.worker import running
from kvbaton.errors import KvbatonError
from kvbaton.protocol.cluster import SETTLE_SECONDS
from kvbaton.protocol.descriptor import Role
from kvbaton.spec.cache import UNREAD
from kvbaton.spec.connector import connector_ports
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Launch, Place, launch


@dataclass(frozen=True)
class Seat:
    """Where this process runs, as against what it runs, which the spec says."""

    host: str
    port: int
    control_port: int | None
    interface: str | None
    rank: int
    leader: str
    drain_seconds: int | None


def run_worker(spec: Spec, role: Role, seat: Seat) -> None:
    try:
        with contextlib.ExitStack() as sockets:
            _run(spec, role, seat, sockets)
    except KvbatonError:
        raise
    except Exception as error:  # a pod's status shows only the last line
        traceback.print_exc()
        raise KvbatonError(f"{role} stopped: {error!r}, in kvbaton itself") from None


def _run(spec: Spec, role: Role, seat: Seat, sockets: contextlib.ExitStack) -> None:
    workers = spec.workers(role)
    taken = {seat.control_port} if seat.control_port else set()
    api = reserve_engine(seat.host, seat.port, partial(connector_ports, spec, role), taken, sockets)
    host, port = address_of(api)
    control = None
    if seat.control_port is not None:
        control = sockets.enter_context(reserve(host, seat.control_port, "--control-port"))
    address = peer_address(host, seat.interface)
    machine = this_machine(spec.ranks_per_node(role), address)
    checkpoint = UNREAD

    def plan(leader: str) -> Launch:
        place = Place(seat.rank, leader if workers.nodes > 1 else "")
        return launch(spec, role, host=host, port=port, machine=machine, place=place, checkpoint=checkpoint)

    plan(address)  # whatever it refuses, it refuses before other nodes wait for this one
    stall_seconds = watch.stall_seconds()
    checkpoint = preflight(spec, {role: {}})[role]
    if role == "decode":
        # Every worker of a fleet would measure anew at each start, with the whole model in its host's memory.
        spec, checkpoint = with_scales(spec, checkpoint, {}, calibrate=False)
    warn_without_secret(address if ipaddress.ip_address(host).is_loopback else host)
    if os.environ.get("VLLM_API_KEY"):
        report.complain("warning", "workers ignore VLLM_API_KEY: only the router checks clients' keys")

    sizes = (workers.nodes, workers.tensor_parallel, workers.data_parallel, workers.expert_parallel)
    terms = Terms(
        role, *sizes, workers.executor, port, seat.leader, workers.pipeline_parallel, spec.deterministic
    )
    node = Node(
        seat.rank,
        terms,
        0 if seat.drain_seconds is None else SETTLE_SECONDS + seat.drain_seconds,
        lambda leader: running(*command(plan(leader)), sys.stdout.buffer),
    )
    member: Leader | Follower
    if seat.rank:
        assert seat.control_port
        member = Follower(node, seat.control_port)
        report.say(f"Loading {spec.model} for {role}, as node {seat.rank} of {workers.nodes}")
    else:
        member = Leader(node, address, url_of(api), stall_seconds)
        report.say(f"Loading {spec.model} for {role} at {url_of(api)}")
    drain = None if seat.drain_seconds is None else node.leaving.set
    run_until_stopped(_work(node, member, control), drain)


async def _work(node: Node, member: Leader | Follower, control: socket.socket | None) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if control:
            url = url_of(control)
            routes = member.routes() if isinstance(member, Leader) else []
            await stack.enter_async_context(controlling(control, node.state, routes))
            report.say(f"Its state: {url}/ready")
        await member.run()
