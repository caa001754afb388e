"""`kvbaton router` as a process of its own."""

import os
import re
import subprocess
import sys

import httpx

from kvbaton.protocol.routes import SECRET_VARIABLE
from tests.router.fake_worker import SECRET

_UNSET = ("KVBATON_API_KEY", "VLLM_API_KEY", "KUBERNETES_SERVICE_HOST")


def command(*flags):
    return [sys.executable, "-m", "kvbaton", "router", "--port", "0", "--control-port", "0", *flags]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name not in _UNSET}
    return inherited | {SECRET_VARIABLE: SECRET.decode()} | variables


class RouterProcess:
    def __init__(self, *flags, **variables):
        env = environment(**variables)
        self.process = subprocess.Popen(command(*flags), stdout=subprocess.PIPE, text=True, env=env)

    def __enter__(self):
        lines = self.process.stdout.readline(), self.process.stdout.readline()
        self.url, control = (re.search(r"http://[\d.:]+", line)[0] for line in lines)
        self.control = httpx.Client(base_url=control, verify=False)
        return self

    def __exit__(self, *_):
        self.control.close()
        self.process.kill()
        self.process.communicate()

    def ready(self):
        return self.control.get("/ready").is_success

    def fleet(self):
        return {row["id"]: row for row in self.control.get("/fleet").json()["workers"]}
