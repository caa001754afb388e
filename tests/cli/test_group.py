"""An engine on several nodes, each a real command on a loopback address of its own."""

import os
import signal
import socket
import time

import httpx
import pytest

from kvbaton.cli.group.lifeline import Terms, blame
from kvbaton.protocol.cluster import SETTLE_SECONDS
from tests.cli.commands import eventually


@pytest.fixture
def node(kvbaton, stand_ins, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        control_port = free.getsockname()[1]

    def start(rank, *flags, nodes=2, host=None, secret="s"):
        return kvbaton(
            *("decode", model, "--dp", nodes, "--nodes", nodes, "--node-rank", rank, "--leader", "localhost"),
            *("--host", host or f"127.0.0.{rank + 1}", "--port", port, "--control-port", control_port),
            *("--drain-seconds", 120, *flags),
            KVBATON_SECRET=secret,
            **stand_ins.env(),
        )

    return start


@pytest.fixture
def pair(node):
    members = [node(0), node(1)]
    for member in members:
        member.reach("ready")
    return members


def test_engines_start_only_when_all_have_joined_and_are_told_the_leaders_address(node, stand_ins):
    first = node(1, nodes=3)
    first.expect("^Waiting for the leader at http://localhost")
    leader = node(0, nodes=3)
    leader.reach("waiting for node 2")
    assert first.state() == "waiting for the other nodes"
    assert not stand_ins.started()

    first.process.terminate()  # before the start, a node may come and go
    assert first.process.wait(30) == 0
    leader.reach("waiting for node 1, 2")
    for member in (leader, node(1, nodes=3), node(2, nodes=3)):
        member.reach("ready")
    argvs = [engine["argv"] for engine in stand_ins.started(3)]
    assert {argv[argv.index("--data-parallel-address") + 1] for argv in argvs} == {"127.0.0.1"}
    assert ["--headless" in argv for argv in argvs] == [False, True, True]


def test_nodes_that_do_not_belong_are_refused_and_the_group_goes_on(node, pair):
    strangers = {
        "--tp is 3 on node 1 and 1 on the leader": node(1, "--tp", 3, host="127.0.0.3"),
        "node rank 1 is taken": node(1, host="127.0.0.4"),
        "KVBATON_SECRET differs": node(1, host="127.0.0.5", secret="other"),
    }
    for message, stranger in strangers.items():
        assert f"the leader refused this node: {message}" in stranger.error()
    assert httpx.get(pair[0].expect(r"^Its state: (\S+)/ready")[1] + "/group").status_code == 403
    assert [member.state() for member in pair] == ["ready", "ready"]


@pytest.mark.parametrize("culprit", [0, 1])
def test_all_end_with_the_real_cause_though_its_victim_reports_first(pair, stand_ins, culprit):
    engines = stand_ins.started(2)
    os.kill(engines[1 - culprit]["pid"], signal.SIGUSR2)
    pair[0].reach("failed")
    os.kill(engines[culprit]["pid"], signal.SIGUSR1)
    for member in pair:
        assert member.error().endswith(f"decode stopped: node {culprit}: the [bold] cache is odd: mend it\n")
        assert not member.processes()


@pytest.mark.parametrize(
    ("lost", "number", "cause"),
    [
        (0, signal.SIGKILL, "its lifeline broke"),
        (1, signal.SIGINT, "it was told to stop at once"),
        pytest.param(1, signal.SIGKILL, "its lifeline broke", marks=pytest.mark.slow),
        pytest.param(0, signal.SIGINT, "it was told to stop at once", marks=pytest.mark.slow),
        # A stopped process closes nothing, like a node that has lost power.
        pytest.param(0, signal.SIGSTOP, "its lifeline broke", marks=pytest.mark.slow),
        pytest.param(1, signal.SIGSTOP, "its lifeline broke", marks=pytest.mark.slow),
    ],
)
def test_a_lost_node_ends_the_other(pair, lost, number, cause):
    pair[lost].process.send_signal(number)
    assert f"decode stopped: node {lost}: {cause}" in pair[1 - lost].error(25)
    assert not pair[1 - lost].processes()


@pytest.mark.slow
def test_nodes_that_are_restarted_at_once_meet_again(node, pair, stand_ins):
    os.kill(stand_ins.started(2)[1]["pid"], signal.SIGUSR1)
    pair[1].error()
    follower = node(1)
    pair[0].error()
    node(0)
    follower.reach("ready")


@pytest.mark.parametrize("told", [1, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_sigterm_to_one_drains_all_and_every_engine_stays_to_the_end(pair, stand_ins, told):
    engines = stand_ins.started(2)
    stand_ins.report({"kvbaton_requests_open": 1})
    pair[told].process.terminate()
    eventually(lambda: [member.state() for member in pair] == ["draining"] * 2, SETTLE_SECONDS)
    time.sleep(SETTLE_SECONDS + 1.5)
    for engine in engines:
        os.kill(engine["pid"], 0)

    stand_ins.report({})
    for member in pair:
        assert member.process.wait(30) == 0
        assert not member.err
        assert not member.processes()


def test_echoes_are_told_only_when_there_is_nothing_better():
    terms = Terms("prefill", 4, 4, 1, False, "native", 8100, "leader")
    echo = "RuntimeError: Connection reset by peer"
    assert blame(terms, {2: echo}) == f"prefill stopped: node 2: {echo}"
    causes = {0: echo, 3: "no memory", 1: "no memory", 2: "no disk"}
    assert blame(terms, causes) == "prefill stopped: node 3: no memory; node 2: no disk"
