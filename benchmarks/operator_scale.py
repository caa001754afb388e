"""How long the operator takes over many resources at once, and whether it then falls silent.

It starts a real control plane with no node, so it needs root. No pod ever runs: a resource is reconciled
when all its objects exist and it has a status. Kubernetes makes the pods later, at its own limited rate.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parents[1]
CLUSTER = ROOT / "tests/cluster/cluster.sh"
KINDS = "statefulsets,deployments,services,serviceaccounts,roles,rolebindings,secrets,pdb,networkpolicies"
OBJECTS_EACH = 12  # of those kinds
SETTLE_SECONDS = 35  # Kubernetes' garbage collector learns of a new kind within 30
QUIET_SECONDS = 150  # takes in one of the operator's full lists

# Logs each write that the operator sends, whether or not it changes anything.
COUNTING = """
import sys
from kvbaton.cli.main import main
from kvbaton.operator.api import Api

request = Api.request

async def counted(self, method, *args, **params):
    if method != "get":
        print(method, flush=True)
    return await request(self, method, *args, **params)

Api.request = counted
sys.argv[1:] = ["operator"]
main()
"""


def kubectl(*args: str, input: str = "") -> str:
    return subprocess.run(["kubectl", *args], input=input, text=True, capture_output=True, check=True).stdout


def watch_until_all(count: int, holds: Callable[[dict], bool]) -> None:
    """By a watch, since listing them again and again would take a good part of a core."""
    path, done = "/apis/kvbaton.io/v1alpha1/modeldeployments?watch=1&timeoutSeconds=600", set()
    with subprocess.Popen(["kubectl", "get", "--raw", path], stdout=subprocess.PIPE) as watch:
        for line in watch.stdout:
            resource = json.loads(line)["object"]
            if holds(resource.get("status", {})):
                done.add(resource["metadata"]["name"])
            if len(done) == count:
                watch.terminate()
                return
    sys.exit(f"gave up with {len(done)} of {count}")


def placed_nowhere(status: dict) -> bool:
    parts = [each for each in status.get("conditions", ()) if each["type"].endswith("Ready")]
    return bool(parts) and all(each["reason"] == "Unschedulable" for each in parts)


def measure(count: int, folder: Path) -> None:
    kubectl("apply", "-f", str(ROOT / "charts/kvbaton/files/crd.yaml"))
    kubectl("wait", "--for=condition=Established", "crd/modeldeployments.kvbaton.io")
    resource = yaml.safe_load((ROOT / "examples/cpu.yaml").read_text())
    resources = [resource | {"metadata": {"name": f"chat-{index}"}} for index in range(count)]
    writes, log = folder / "writes", folder / "log"
    with writes.open("w") as out, log.open("w") as err:
        operator = subprocess.Popen([sys.executable, "-c", COUNTING], stdout=out, stderr=err)
    try:
        time.sleep(SETTLE_SECONDS)
        if "watching" not in log.read_text():
            sys.exit(f"the operator did not start:\n{log.read_text()}")
        began = time.monotonic()
        kubectl("create", "--validate=false", "-f", "-", input=yaml.safe_dump_all(resources))
        # A status is written last in a pass, after all of the resource's objects.
        watch_until_all(count, lambda status: "url" in status)
        reconciled, cpu = time.monotonic() - began, sum(psutil.Process(operator.pid).cpu_times()[:2])
        made = kubectl("get", KINDS, "-l", "app.kubernetes.io/managed-by=kvbaton", "-o", "name").split()
        if len(made) != OBJECTS_EACH * count:
            sys.exit(f"found {len(made)} objects, not {OBJECTS_EACH * count}")
        print(f"{count} resources, {len(made)} objects: reconciled in {reconciled:.1f} s", flush=True)
        print(f"the operator took {cpu:.1f} s of CPU time, on {os.cpu_count()} cores shared with Kubernetes")
        watch_until_all(count, placed_nowhere)
        print(f"Kubernetes had made every pod, and each status said so, by {time.monotonic() - began:.1f} s")
        time.sleep(5)
        before = len(writes.read_text().split())
        time.sleep(QUIET_SECONDS)
        after = len(writes.read_text().split())
        print(f"writes: {before} until then, and {after - before} in the next {QUIET_SECONDS} s")
        print(f"the operator's memory: {psutil.Process(operator.pid).memory_info().rss / 2**20:.0f} MiB")
    finally:
        operator.send_signal(signal.SIGTERM)
        operator.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resources", type=int, default=200)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        measure(args.resources, args.inside)
        return
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"NODE": "0", "CLUSTER_DIR": f"{folder}/cluster"}
        again = [sys.executable, "-m", "benchmarks.operator_scale", "--resources", str(args.resources)]
        try:
            subprocess.run([CLUSTER, "up"], env=env, check=True)
            subprocess.run([CLUSTER, "exec", *again, "--inside", folder], env=env, check=True)
        finally:
            subprocess.run([CLUSTER, "down"], env=env, check=False)


if __name__ == "__main__":
    main()
