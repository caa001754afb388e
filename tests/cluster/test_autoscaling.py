"""The operator's autoscaler on real pods and vLLM."""

import time

import pytest

from tests.cluster.installed import Resource, installed
from tests.cluster.load import no_request_fails
from tests.cluster.test_serving import MODEL, SMALL, all_were_split, tiny_spec

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

ROLES = ("prefill", "decode")
SEATS = 8
# On any machine, the heavy load wants more seats than one decode engine has, and its prompts take too long
# for any of them to wait behind another.
AUTOSCALING = {
    "prefill": {"maxReplicas": 2},
    "decode": {"maxReplicas": 2},
    "firstToken": "20ms",
    "tokenGap": "5s",
    "scaleDownSeconds": 30,
}


@pytest.fixture
def chat(helm, kubectl, namespace, tiny):
    with installed(helm, kubectl):
        spec = tiny_spec(tiny, engineArgs=[*SMALL, f"--max-num-seqs={SEATS}"])
        resource = Resource(kubectl, namespace).apply(spec)
        yield resource.settles()
        print(*(f"{reason}: {message}" for reason, message in resource.events()), sep="\n")
        resource.delete()


def test_both_roles_follow_the_load_up_and_down_and_no_request_fails(chat, kubectl):
    def reach(summary):
        began = time.monotonic()
        chat.until(
            lambda: all(chat.status.get(role, {}).get("summary") == summary for role in ROLES), summary, 600
        )
        chat.settles()
        print(f"{summary} of each role after {time.monotonic() - began:.0f} s")

    def stored():
        return chat.get("modeldeployment", "chat")["metadata"]

    first = [chat.runs(role) for role in ROLES]
    chat.patch(autoscaling=AUTOSCALING).reaches("Autoscaling", "FollowingLoad")
    generation = stored()["generation"]
    assert "FollowingLoad" in chat.kubectl("get", "modeldeployments")

    # Its long answers are under way whenever an engine is told to stop.
    with no_request_fails(chat.url, MODEL, "light load", clients=1, prompt=16, tokens=512, least=3):
        with no_request_fails(chat.url, MODEL, "heavy load", clients=2 * SEATS, prompt=600, tokens=96):
            reach("2/2")
            grown = [chat.runs(role) for role in ROLES]
            kubectl("delete", "pods", "--all", "--namespace", "kvbaton")
            kubectl("rollout", "status", "--namespace", "kvbaton", "deployment/kvbaton-operator")
            time.sleep(20)
            assert [chat.runs(role) for role in ROLES] == grown
        reach("1/1")

    assert [chat.runs(role) for role in ROLES] == first
    assert stored()["generation"] == generation
    assert all_were_split(chat)
    steps = {(reason, message.partition(":")[0]) for reason, message in chat.events() if "Scaled" in reason}
    assert steps == {
        *(("ScaledUp", f"Scaling {role} from 1 to 2") for role in ROLES),
        *(("ScaledDown", f"Scaling {role} from 2 to 1") for role in ROLES),
    }

    chat.patch(autoscaling=None).settles()
    assert not chat.condition("Autoscaling")
    assert [chat.runs(role) for role in ROLES] == first
