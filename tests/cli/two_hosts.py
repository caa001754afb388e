"""The documented recipe for several hosts, in two network namespaces. Run it inside a new one."""

import contextlib
import json
import os
import subprocess
import sys

from tests.engines import call, metrics, until

PREFILL, DECODE = "http://192.0.2.1:8100", "http://192.0.2.2:8200"
ROUTER = "http://127.0.0.1:8000"


def both_ready():
    with contextlib.suppress(OSError):
        return [worker["state"] for worker in call(f"{ROUTER}/fleet")[1]["workers"]] == ["ready"] * 2


def main(model):
    os.environ.update(
        KVBATON_SECRET="shared", OMP_NUM_THREADS="1", PATH=f"{os.environ['PATH']}:/usr/sbin:/sbin"
    )
    with contextlib.ExitStack() as stack:

        def start(*argv):
            process = stack.enter_context(subprocess.Popen(argv, stdout=sys.stderr))
            stack.callback(process.terminate)
            return process

        other = start("unshare", "--net", "sleep", "600").pid
        until(lambda: os.readlink(f"/proc/{other}/ns/net") != os.readlink("/proc/self/ns/net"), "a namespace")
        there = ("nsenter", "--target", str(other), "--net")
        subprocess.run(f"ip link add eth0 type veth peer name eth0 netns {other}".split(), check=True)
        for place, address in ((there, "192.0.2.1"), ((), "192.0.2.2")):
            for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                subprocess.run([*place, "ip", *command.split()], check=True)

        kvbaton = (sys.executable, "-m", "kvbaton")
        start(*kvbaton, "router", "--prefill", PREFILL, "--decode", DECODE)
        start(*kvbaton, "decode", model, "--host", "192.0.2.2")
        start(*there, *kvbaton, "prefill", model, "--host", "192.0.2.1")
        until(both_ready, "both engines", 400)
        probe = call(f"{ROUTER}/probe", {"prefill": "prefill-0", "decode": "decode-0"})[1]
        received = metrics(DECODE)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        print(json.dumps({**probe, "received": received}))


if __name__ == "__main__":
    main(sys.argv[1])
