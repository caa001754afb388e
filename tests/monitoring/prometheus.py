"""A real Prometheus, and the queries that the chart ships. `make test-monitoring` fetches its programs."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import yaml

from tests.cli.commands import eventually

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "charts/kvbaton/files/alerts.yaml"
DASHBOARD = json.loads((ROOT / "charts/kvbaton/files/dashboard.json").read_text())
MANUAL = (ROOT / "docs/monitoring.md").read_text()
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
_INTERVAL = 2  # seconds, and so also a scrape's limit
_SETTLED = _INTERVAL + 1


def program(name):
    found = shutil.which(name, path=f"{ROOT}/.venv/prometheus:{os.environ['PATH']}")
    assert found, f"{name} is missing: run `make test-monitoring`, which fetches it"
    return found


def promtool(*args):
    done = subprocess.run([program("promtool"), *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_threshold(expression):
    return re.fullmatch(r"(.*\)) (==|>) [\d.]+", expression, re.DOTALL)[1]


def configured(urls):
    """The manual's configuration, with this fleet's addresses."""
    config = yaml.safe_load(re.search(r"```yaml\n(rule_files:.*?)```", MANUAL, re.DOTALL)[1])
    for group in config["scrape_configs"][0]["static_configs"]:
        group["targets"] = [urls[group["labels"]["component"]].removeprefix("http://")]
    assert [ROOT / name for name in config["rule_files"]] == [ALERTS]
    pace = {"scrape_interval": f"{_INTERVAL}s", "evaluation_interval": "1s"}
    return config | {"rule_files": [str(ALERTS)], "global": pace}


def scrape(ask):
    """Waits for a moment at which all three targets have answered a scrape that began after now.

    A worker whose engine is slow to answer leaves our metrics out, so `up` does not tell.
    """
    ours = '{__name__=~"kvbaton_router_queued|kvbaton_buffer_bytes"}'
    query = f"count((timestamp(up) > {time.time()}) and on (instance) {ours}) == 3"
    # A scrape is dated by its start, so one that is under way could still change a later moment.
    return eventually(lambda: ask("query", query=query, time=time.time() - _SETTLED)["result"])[0]["value"][0]


@contextlib.contextmanager
def running(config, folder):
    """Yields a function that calls its API."""
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    promtool("check", "config", folder / "prometheus.yaml")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def ask(path, **params):
        answer = httpx.get(f"http://{address}/api/v1/{path}", params=params, timeout=60, trust_env=False)
        assert answer.status_code == 200, answer.text
        return answer.json()["data"]

    def is_up():
        assert process.poll() is None, (folder / "prometheus.log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/-/ready", trust_env=False).is_success

    argv = [program("prometheus"), "--config.file=prometheus.yaml", f"--web.listen-address={address}"]
    argv.append("--storage.tsdb.path=data")  # Debian's default is one folder for the machine, with old series
    with (
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen(argv, cwd=folder, stderr=log) as process,
    ):
        try:
            eventually(is_up)
            yield ask
        finally:
            process.kill()
