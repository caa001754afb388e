"""The alerts on an outage, from a real router's own series and a real Prometheus's own evaluation."""

import socket

from tests.cli.commands import Command, eventually
from tests.monitoring import prometheus


def test_a_router_that_has_no_worker_and_then_dies_raises_one_alert_and_then_the_other(tmp_path):
    def raised(ask, name):
        """Pending will do: `test_alerts.py` has the waits."""
        found = [alert["labels"] for alert in ask("alerts")["alerts"]]
        return found == [
            {"alertname": name, "namespace": "local", "model_deployment": "chat", "severity": "critical"}
        ]

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{closed.getsockname()[1]}"
        router = Command(("router", "--port", 0, "--split", "never", "--decode", nobody), tmp_path, {})
        try:
            urls = {
                "router": router.expect(r"http://127\.0\.0\.1:\d+")[0],
                "prefill": nobody,
                "decode": nobody,
            }
            with prometheus.running(prometheus.configured(urls), tmp_path) as ask:
                eventually(lambda: raised(ask, "KvbatonNoDecodeWorker"))
                router.close()
                eventually(lambda: raised(ask, "KvbatonRouterDown"))
        finally:
            router.close()
