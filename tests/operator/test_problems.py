import pytest

from kvbaton.operator.problems import pod_problem, worst
from tests.operator import pods

NOW = "2026-01-01T00:00:00Z"


def problem(status, warnings=None):
    return pod_problem({"metadata": {"name": "p", "uid": "u"}, "status": status}, warnings or {})


@pytest.mark.parametrize(
    ("status", "reason", "message"),
    [
        ({}, "Starting", "pod p is starting"),
        (pods.unschedulable(NOW), "Unschedulable", "Insufficient nvidia.com/gpu"),
        (pods.waiting(NOW, "ImagePullBackOff", "not found"), "ImagePullFailed", "its image: not found"),
        (pods.waiting(NOW, "CreateContainerConfigError", 'secret "hub" not found'), "CannotStart", '"hub"'),
        ({"phase": "Failed", "message": "The node was low on memory"}, "CannotStart", "low on memory"),
        (pods.running(NOW, ready=False), "Loading", "is not ready"),
        (pods.crashing(NOW), "Crashed", f"pod p: {pods.CAUSE}"),
        (pods.crashing(NOW, reason="OOMKilled"), "Crashed", "raise its memory limit"),
        (pods.crashing(NOW, message="exec format error\n\n"), "Crashed", "code 1: exec format error"),
        (pods.crashing(NOW, message="", exitCode=0), "Restarting", "raise startupSeconds"),
    ],
)
def test_the_cause_is_named(status, reason, message):
    assert problem(status).reason == reason
    assert message in problem(status).message


def test_a_pod_that_is_ready_again_has_no_problem():
    assert problem(pods.crashing(NOW) | {"conditions": pods.running(NOW, ready=True)["conditions"]}) is None


def test_events_explain_a_pod_that_says_nothing_itself():
    found = problem(pods.waiting(NOW, "ContainerCreating"), {"u": "hostPath type check failed"})
    assert (found.reason, found.blocks) == ("CannotStart", True)
    assert "hostPath type check failed" in found.message


def test_the_pod_that_holds_up_an_engine_speaks_for_it():
    waiting, stuck = problem(pods.running(NOW, ready=False)), problem(pods.unschedulable(NOW))
    assert worst([None, waiting, stuck]) == stuck
