"""A prefill and a decode engine that span the same two nodes. Run it as the first process of new namespaces.

Each node has its own network and shared memory, and holds one engine's leader and the other's follower.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from kvbaton.cli import guard
from kvbaton.cli.engine import command
from kvbaton.cli.machine import this_machine
from kvbaton.protocol import routes
from kvbaton.spec.deployment import Spec
from kvbaton.spec.launch import Place, launch
from tests.engine.handover import TOLERANCE, Attempt, gap, request, tokens
from tests.engines import CHUNKED, MAX_RANKS, SECRET, SMALL, Engine, Wanted, call, metrics, until, wait_idle
from tests.following import following

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def make_nodes(stack):
    """The command that enters each node, by its address."""
    holder = "mount -t tmpfs tmpfs /dev/shm && echo && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    other = stack.enter_context(
        subprocess.Popen(["unshare", "--net", "--mount", "sh", "-c", holder], **pipes)
    )
    assert other.stdout.readline()
    there = ["nsenter", "--target", str(other.pid), "--net", "--mount", f"--wd={os.getcwd()}"]
    nodes = dict(zip(ADDRESSES, ([], there), strict=True))
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    subprocess.run(f"ip link add eth0 type veth peer name eth0 netns {other.pid}".split(), check=True)
    for address, enter in nodes.items():
        for words in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            subprocess.run([*enter, "ip", *words.split()], check=True)
    return nodes


class Group(Engine):
    """One engine, with each of its nodes' commands under the supervisor's guard."""

    def __init__(self, spec, role, port, nodes, logs):
        self.workers = spec.workers(role)
        self.wanted, self.folder = Wanted(role, self.workers.tensor_parallel), spec.model
        self.addresses = list(nodes)[: self.workers.nodes]
        self.url = f"http://{self.addresses[0]}:{port}"
        self._members = {}
        machine = dataclasses.replace(this_machine(MAX_RANKS), interface="eth0")
        for rank, address in enumerate(self.addresses):
            place = Place(rank, self.addresses[0])
            argv, env = command(launch(spec, role, host=address, port=port, machine=machine, place=place))
            log = logs / f"{role}-{rank}.log"
            with log.open("wb") as output:
                argv = [*nodes[address], sys.executable, guard.__file__, *argv]
                self._members[log] = subprocess.Popen(
                    argv, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output
                )

    def is_up(self):
        for log, process in self._members.items():
            assert process.poll() is None, f"a node has exited:\n{log.read_text()[-10000:]}"
        with contextlib.suppress(OSError):
            return call(f"{self.url}/health")[0] == 200

    def stop(self):
        for process in self._members.values():
            process.stdin.close()
        for process in self._members.values():
            process.wait()

    def received_by_rank(self):
        total, name = metrics(self.url), "vllm:prompt_tokens_by_source_total"
        ranks = range(self.workers.data_parallel)
        return [total(name, source="external_kv_transfer", engine=str(rank)) for rank in ranks]


def check_descriptor(engine):
    """Each data-parallel rank listens on the node that it runs on."""
    descriptor = engine.private(routes.DESCRIPTOR_PATH)[1]
    copies, nodes = engine.workers.data_parallel, engine.workers.nodes
    hosts = [endpoint.removeprefix("tcp://").partition(":")[0] for endpoint in descriptor["endpoints"]]
    assert hosts == [engine.addresses[rank * nodes // copies] for rank in range(copies)]
    assert descriptor["tensor_parallel"] == engine.workers.tensor_parallel


def check_each_pair(prefill, decode, pairs):
    for ranks, codec in itertools.product(pairs, ("none", "c8")):
        expected = decode.received_by_rank()
        expected[ranks[1]] += 299
        attempt = Attempt(prefill, decode, request(tokens(300)), codec, ranks)
        attempt.check(sent=299)
        assert decode.received_by_rank() == expected
        assert attempt.receipt().wire_bytes


def check_all_pairs_at_once(prefill, decode, pairs):
    """Decode asks first, so that its ranks wait for KV while others generate."""
    before = decode.received_tokens()
    attempts = [
        Attempt(prefill, decode, request(tokens(500, seed), max_tokens=8), ranks=ranks)
        for seed, ranks in enumerate(pairs * 2)
    ]
    with ThreadPoolExecutor(2 * len(attempts)) as threads:
        answers = [threads.submit(attempt.collect) for attempt in attempts]
        until(lambda: metrics(decode.url)("kvbaton_transfers_open") == len(attempts), "every claim to show")
        list(threads.map(Attempt.offer, attempts))
    for attempt, (status, answer) in zip(attempts, (answer.result() for answer in answers), strict=True):
        assert status == 200, answer
        assert gap(decode, attempt.body["prompt"], answer) < TOLERANCE["none"]
    wait_idle(prefill, decode)
    assert decode.received_tokens() - before == 499 * len(attempts)


def check_feeds(prefill, decode, pairs):
    with following(prefill, decode) as view:
        for first, second in pairs:
            attempt = Attempt(prefill, decode, request(tokens(300)), ranks=(first, second))
            attempt.check(sent=299)
            prompt, both = view.prompt(attempt.body), (first, prefill.workers.data_parallel + second)
            expected = [256 * (rank in both) for rank in range(len(view.free()))]
            until(lambda prompt=prompt, held=expected: view.held(prompt) == held, "both ranks' reports")


def check_held_and_released(prefill, decode):
    """What an idle prefill engine holds shows in its gauge, and the router can free it on any rank."""
    ranks = range(prefill.workers.data_parallel)
    attempts = [Attempt(prefill, decode, request(tokens(200)), ranks=(rank, 0)) for rank in ranks]
    for attempt in attempts:
        attempt.offer()
    until(lambda: not metrics(prefill.url)("vllm:num_requests_running"), "prefill to finish")
    for left, attempt in zip(reversed(ranks), attempts, strict=True):
        assert metrics(prefill.url)("kvbaton_transfers_open") == left + 1
        assert prefill.private(routes.TRANSFERS_PATH + attempt.id, "DELETE")[0] == 204
    wait_idle(prefill)
    attempts[-1].check_failure("released")


def main(folder, logs, layout):
    scratch = tempfile.mkdtemp()
    os.environ.update(
        {routes.SECRET_VARIABLE: SECRET.decode(), "TMPDIR": scratch},
        PATH=f"{os.environ['PATH']}:/usr/sbin:/sbin",
    )
    args = [*SMALL, *CHUNKED]
    if "expertParallel" in layout:
        args += ["--worker-extension-cls", "tests.engine.experts.SharedExperts"]
    spec = Spec.model_validate({"model": folder, "engineArgs": args, **json.loads(layout)})
    with contextlib.ExitStack() as stack:
        nodes = make_nodes(stack)
        prefill = Group(spec, "prefill", 8100, nodes, Path(logs))
        stack.callback(prefill.stop)
        decode = Group(spec, "decode", 8200, dict(reversed(nodes.items())), Path(logs))
        stack.callback(decode.stop)
        until(lambda: all([prefill.is_up(), decode.is_up()]), "both engines", 600)

        pairs = list(itertools.product(range(spec.prefill.data_parallel), range(spec.decode.data_parallel)))
        check_descriptor(prefill)
        check_descriptor(decode)
        check_each_pair(prefill, decode, pairs)
        check_all_pairs_at_once(prefill, decode, pairs)
        check_feeds(prefill, decode, pairs)
        check_held_and_released(prefill, decode)

    left = [
        process for process in psutil.Process().children(True) if process.status() != psutil.STATUS_ZOMBIE
    ]
    assert not left, [process.cmdline() for process in left]
    assert not list(Path(scratch).glob("ray-*"))
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
