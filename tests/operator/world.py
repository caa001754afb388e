"""A small stand-in for Kubernetes, for the many orders of events that real pods are too slow to try.

It runs the operator's real `plan`. Its pods have the statuses of `tests/operator/pods.py`, and
`tests/cluster/test_operator.py` checks the same causes on real pods.
"""

import copy
import itertools
from dataclasses import replace

from kvbaton.operator.events import transitions
from kvbaton.operator.names import timestamp
from kvbaton.operator.plan import Observed, key, plan
from kvbaton.operator.settings import Settings
from kvbaton.protocol.cluster import ADMITTED, ENGINE, REVISION, ROLE
from kvbaton.protocol.probe import ProbeResult
from tests.operator import pods

# Engine flags that decide a pod's fate here.
CRASHES, GARBLES, HANGS = "--crashes", "--garbles", "--hangs"

TICK, LOADING, DRAINING = 10, 30, 20
DEVICE = "nvidia.com/gpu"


class World:
    idle_tick = 15 * TICK

    def __init__(self, devices=1000, **spec):
        metadata = {"name": "chat", "namespace": "ns", "uid": "first", "generation": 1}
        self.resource = {"metadata": metadata, "spec": {"model": "a/b", "accelerator": "cuda", **spec}}
        self.devices, self.settings, self.now = devices, Settings(), 1_000_000.0
        self.objects, self.observed, self.refuse = {}, Observed(), lambda wanted: None
        self.broken_codecs, self.draining = (), lambda pod: DRAINING
        self.started, self.probes, self.writes, self.events = [], 0, 0, []
        self.fewest = {"prefill": 1000, "decode": 1000}  # serving engines, since `watch`
        self.most = {"prefill": 0, "decode": 0}  # engines of any kind
        self._uids, self._placed, self._sent = itertools.count(), {}, {}

    def set(self, **changes):
        for name, value in changes.items():
            old = self.resource["spec"].get(name)
            self.resource["spec"][name] = (old or {}) | value if isinstance(value, dict) else value
        self.resource["metadata"]["generation"] += 1
        return self

    def watch(self):
        self.started, self.writes, self.events = [], 0, []
        self.fewest, self.most = dict.fromkeys(self.fewest, 1000), dict.fromkeys(self.most, 0)
        return self

    def run(self, seconds=600):
        end, idle = self.now + seconds, 0
        while self.now < end:
            # Once nothing moves, only a deadline can change that, and time may pass in larger steps.
            self.now = min(end, self.now + (TICK if idle < 6 else self.idle_tick))
            before = self.writes, len(self.objects)
            self.operate()
            self.kubernetes()
            idle = idle + 1 if before == (self.writes, len(self.objects)) and not self.observed.outcome else 0
            for role in self.fewest:
                self.fewest[role] = min(self.fewest[role], len(self.serving(role)))
                self.most[role] = max(self.most[role], len({labels(p)[ENGINE] for p in self.pods(role)}))
        return self

    def condition(self, kind):
        found = next(each for each in self.resource["status"]["conditions"] if each["type"] == kind)
        return found["status"], found["reason"], found["message"]

    def of_kind(self, kind):
        return [each for each in self.objects.values() if each["kind"] == kind]

    def pods(self, role):
        return [pod for pod in self.of_kind("Pod") if labels(pod)[ROLE] == role]

    def serving(self, role):
        """The leaders that a router would use."""
        records = map(labels, self.of_kind("ControllerRevision"))
        admitted = {(each[ROLE], each[REVISION]) for each in records if each[ADMITTED] == "true"}
        return [
            pod
            for pod in self.pods(role)
            if pod["metadata"]["name"].endswith("-0")
            and pods.is_ready(pod)
            and (role, labels(pod)[REVISION]) in admitted
        ]

    def plan(self, **changes):
        observed = replace(self.observed, objects=list(self.objects.values()), **changes)
        return plan(self.resource, observed, self.settings, self.now)

    def operate(self):
        routed = {pod["metadata"]["name"] for role in self.fewest for pod in self.serving(role)}
        planned, refusals, outcome = self.plan(routed=routed), {}, None
        for wanted in planned.apply:
            if why := self.refuse(wanted):
                refusals[key(wanted)] = why
            elif self._sent.get(key(wanted)) != wanted or key(wanted) not in self.objects:
                self._sent[key(wanted)] = wanted
                self._put(copy.deepcopy(wanted))
                self.writes += 1
        for each in planned.delete:
            del self.objects[key(each)]
        self.writes += len(planned.delete) + (self.resource.get("status") != planned.status)
        self.events += [*planned.events, *transitions(self.resource.get("status", {}), planned.status)]
        self.resource["status"] = planned.status
        if planned.probe:
            request, self.probes = planned.probe[1], self.probes + 1
            wrong = any(
                GARBLES in args(self.objects["Pod", pod]) for pod in (request.prefill, request.decode)
            )
            wrong |= any(codec in self.broken_codecs for codec in request.codecs)
            verdict = ("fail", "the cache did not arrive as it was made") if wrong else ("pass", None)
            result = ProbeResult(
                request.prefill, request.decode, *verdict, "tcp", "c8", 330, 53, 100, 1e9, 0.01
            )
            outcome = request.pair, result
        records = [each for each in planned.apply if each["kind"] == "ControllerRevision"]
        self.observed = Observed(records=records, refusals=refusals, outcome=outcome)
        return planned

    def kubernetes(self):
        wanted = {
            f"{each['metadata']['name']}-{index}": each
            for each in self.of_kind("StatefulSet")
            for index in range(each["spec"]["replicas"])
        }
        for each in self.of_kind("Deployment"):
            revision = each["spec"]["template"]["metadata"]["labels"][REVISION]
            wanted |= {f"chat-router-{revision}-{index}": each for index in range(each["spec"]["replicas"])}
        for pod in self.of_kind("Pod"):
            name, metadata = pod["metadata"]["name"], pod["metadata"]
            if "deletionTimestamp" in metadata:
                if metadata["deletionTimestamp"] <= timestamp(self.now) and not pod.get("stuck"):
                    del self.objects[key(pod)]
                    self._placed.pop(name, None)
            elif name not in wanted:
                metadata["deletionTimestamp"] = timestamp(
                    self.now + self.draining(pod) * (name in self._placed)
                )
        for name, parent in wanted.items():
            if ("Pod", name) not in self.objects:
                template = copy.deepcopy(parent["spec"]["template"])
                self._put(template | {"kind": "Pod", "metadata": template["metadata"] | {"name": name}})
                self.started.append(name)
            self._progress(self.objects["Pod", name])

    def _progress(self, pod):
        name = pod["metadata"]["name"]
        used = sum(needs(each) for each in self.of_kind("Pod") if each["metadata"]["name"] in self._placed)
        if name not in self._placed and used + needs(pod) > self.devices:
            pod["status"] = pods.unschedulable(pod["metadata"]["creationTimestamp"])
            return
        since = self._placed.setdefault(name, self.now)
        peers = [p for p in self.of_kind("Pod") if labels(p).get(ENGINE, p) == labels(pod).get(ENGINE)]
        whole = all(peer["metadata"]["name"] in self._placed for peer in peers)
        loaded = self.now - since >= LOADING and whole
        if loaded and CRASHES in args(pod):
            pod["status"] = pods.crashing(timestamp(since), restarts=int(self.now - since) // LOADING)
        else:
            ready = loaded and HANGS not in args(pod)
            pod["status"] = pods.running(timestamp(since), ready, timestamp(since + LOADING * ready))

    def _put(self, new):
        old = self.objects.get(key(new), {}).get("metadata", {})
        born = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": timestamp(self.now)}
        new["metadata"] |= {name: old.get(name, value) for name, value in born.items()}
        self.objects[key(new)] = new


def labels(of):
    return of["metadata"]["labels"]


def args(pod):
    return pod["spec"]["containers"][0]["args"]


def needs(pod):
    return int(pod["spec"]["containers"][0]["resources"].get("limits", {}).get(DEVICE, 0))
