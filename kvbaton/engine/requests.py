"""Gauges of the requests that a worker holds right now.

vLLM's own are set after each step. They miss a request that is being tokenized, is in its first step, or is
still being sent to its client, so they cannot tell a supervisor that the worker is idle, or stuck.
"""

from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Receive, Scope, Send


class CountedRequests(Collector):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._state: Any = None
        self._open = 0
        REGISTRY.register(self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._state = scope["app"].state
        is_work = scope.get("method") == "POST"
        self._open += is_work
        try:
            await self._app(scope, receive, send)
        finally:
            self._open -= is_work

    def collect(self) -> Iterator[Metric]:
        if self._state is None:
            return
        model = self._state.vllm_config.model_config.served_model_name
        unfinished = self._state.engine_client.get_num_unfinished_requests()
        for name, text, value in (
            ("kvbaton_requests_open", "POST requests whose answers are not yet sent in full.", self._open),
            ("kvbaton_requests_unfinished", "Sequences that the engine has been given to run.", unfinished),
        ):
            gauge = GaugeMetricFamily(name, text, labels=["model_name"])
            gauge.add_metric([model], value)
            yield gauge
