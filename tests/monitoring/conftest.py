"""One fleet for all: `kvbaton serve` on real engines that log JSON and send traces, and a real Prometheus."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import yaml

from tests import engines, otlp
from tests.cli.commands import Command
from tests.monitoring import prometheus

PRIVATE = "confidential"  # in the key and in every prompt
KEY = {"x-api-key": f"{PRIVATE}-key"}


@dataclass(frozen=True)
class Fleet:
    serve: Command
    urls: dict[str, str]  # of the router, prefill and decode
    folder: Path
    private: str = PRIVATE

    def post(self, path, body, headers):
        body = {"model": engines.MODEL} | body
        answer = httpx.post(f"{self.urls['router']}/v1/{path}", json=body, headers=KEY | headers, timeout=120)
        assert answer.status_code == 200, answer.text
        return answer

    def converse(self, name):
        """One stream of each API. Returns their ids."""
        words = f"{name} {PRIVATE} " * 20
        bodies = {
            "completions": {"prompt": words, "max_tokens": 8, "ignore_eos": True},
            "chat/completions": {"messages": [{"role": "user", "content": words}], "max_tokens": 8},
            "responses": {"input": words, "max_output_tokens": 8},
        }
        ids = [f"{name}-{index}" for index in range(len(bodies))]
        for request_id, (path, body) in zip(ids, bodies.items(), strict=True):
            self.post(path, body | {"stream": True}, {"x-request-id": request_id})
        return ids


@pytest.fixture(scope="session")
def receiver():
    with otlp.Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="session")
def fleet(tiny, receiver):
    # Not under tmp_path, which is too long for the paths of vLLM's Unix sockets.
    with tempfile.TemporaryDirectory() as folder:
        spec = {
            "model": str(tiny("six-heads")),
            "engineArgs": [*engines.SMALL, "--enable-log-requests"],
            "logFormat": "json",
            "tracing": {"endpoint": receiver.urls["grpc"], "protocol": "grpc"},
        }
        kind = {"apiVersion": "kvbaton.io/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": "chat"}}
        Path(folder, "chat.yaml").write_text(yaml.safe_dump(kind | {"spec": spec}))
        # So that only a test can end a call that the receiver holds.
        env = otlp.PROMPTLY | {"OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        words = ("serve", "-f", "chat.yaml", "--port", 0, "--api-key", KEY["x-api-key"])
        serve = Command(words, Path(folder), env)
        try:
            url = serve.expect(r'"curl (http://\S+)/v1/', seconds=400)[1]
            workers = httpx.get(f"{url}/fleet", headers=KEY).json()["workers"]
            yield Fleet(
                serve, {"router": url} | {each["role"]: each["url"] for each in workers}, Path(folder)
            )
        finally:
            serve.close()


@pytest.fixture(scope="session")
def ask(fleet, tmp_path_factory):
    """Calls the API of a Prometheus that has scraped the fleet before and after some traffic."""
    with prometheus.running(prometheus.configured(fleet.urls), tmp_path_factory.mktemp("prometheus")) as ask:
        prometheus.scrape(ask)
        fleet.converse("measured")
        # Later scrapes may time out on a busy machine, so queries are asked of this moment.
        yield functools.partial(ask, time=prometheus.scrape(ask))
