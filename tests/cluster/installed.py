"""The chart and its resources, handled as a user would: by helm and kubectl."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/kvbaton"
CRD = "crd/modeldeployments.kvbaton.io"
RELEASE = ("kvbaton", "--namespace", "kvbaton")
CHILDREN = (
    "pods,statefulsets,controllerrevisions,deployments,replicasets,services,endpointslices,secrets,"
    "serviceaccounts,roles,rolebindings,poddisruptionbudgets,networkpolicies"
)


def install(helm, *flags):
    helm("upgrade", "--install", *RELEASE, CHART, "--create-namespace", "--wait", *flags)


@contextmanager
def installed(helm, kubectl):
    kubectl("delete", CRD, "--ignore-not-found")
    try:
        install(helm)
        yield
    finally:
        print(
            kubectl(
                "logs", "--namespace", "kvbaton", "deployment/kvbaton-operator", "--tail=200", check=False
            )
        )
        helm("uninstall", *RELEASE, "--ignore-not-found", "--wait")
        kubectl("delete", CRD, "--ignore-not-found")


def example(name):
    return yaml.safe_load((ROOT / "examples" / f"{name}.yaml").read_text())


class Resource:
    """One ModelDeployment in a namespace of its own."""

    def __init__(self, kubectl, namespace, name="chat"):
        self._kubectl, self.namespace, self.name = kubectl, namespace, name

    def kubectl(self, *args, **options):
        return self._kubectl("--namespace", self.namespace, *args, **options)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "--output", "json", "--ignore-not-found") or "{}")
        return found.get("items", found)

    def apply(self, spec):
        head = {
            "apiVersion": "kvbaton.io/v1alpha1",
            "kind": "ModelDeployment",
            "metadata": {"name": self.name},
        }
        self.kubectl("apply", "--filename", "-", input=json.dumps(head | {"spec": spec}))
        return self

    def patch(self, **spec):
        self.kubectl(
            "patch", "modeldeployment", self.name, "--type=merge", "--patch", json.dumps({"spec": spec})
        )
        return self

    def delete(self):
        self.kubectl("delete", "modeldeployment", self.name, "--ignore-not-found")
        self.until(lambda: not self.children(), "nothing is left", 240)

    def children(self):
        return self.get(CHILDREN, "--selector", "app.kubernetes.io/managed-by=kvbaton")

    def pods(self, role):
        return list(self.get("pods", "--selector", f"kvbaton.io/role={role}"))

    def runs(self, role):
        """What a restart of a pod, or of its container, would change."""
        return {
            (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"])
            for pod in self.pods(role)
        }

    @property
    def status(self):
        """Empty while it speaks of an earlier spec."""
        found = self.get("modeldeployment", self.name)
        status = found.get("status", {})
        return status if status.get("observedGeneration") == found["metadata"]["generation"] else {}

    def condition(self, kind):
        return next((each for each in self.status.get("conditions", ()) if each["type"] == kind), {})

    def reaches(self, kind, reason, seconds=600):
        """Returns the condition's message."""
        found = self.until(lambda: (c := self.condition(kind)).get("reason") == reason and c, reason, seconds)
        return found["message"]

    def settles(self):
        self.reaches("RolledOut", "Complete", 900)
        return self

    def events(self):
        found = self.get("events", "--field-selector", "involvedObject.kind=ModelDeployment")
        return [(each["reason"], each["message"]) for each in found]

    def until(self, found, what, seconds=60):
        deadline = time.monotonic() + seconds
        while not (result := found()):
            if time.monotonic() > deadline:
                pods = self.kubectl("get", "pods", "--output", "wide")
                logs = self.kubectl(
                    "logs", "--selector", "kvbaton.io/role", "--prefix", "--tail=30", check=False
                )
                pytest.fail(f"not within {seconds} s: {what}\n{yaml.safe_dump(self.status)}{pods}{logs}")
            time.sleep(1)
        return result

    @property
    def url(self):
        """The Service's address. Tests run beside the cluster's DNS, but outside its search path."""
        return f"http://{self.get('service', self.name)['spec']['clusterIP']}:8000"
