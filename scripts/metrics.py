"""docs/metrics.md, from what the collectors serve when nothing has happened yet."""

import ast
from collections import Counter
from pathlib import Path
from types import SimpleNamespace as Blank

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily

from kvbaton import engine
from kvbaton.engine.metrics import WorkerMetrics
from kvbaton.engine.requests import CountedRequests
from kvbaton.router.metrics import Metrics

_PAGE = """\
# Metrics

The router and each worker serve Prometheus text at `/metrics`, with no key. The router's `/fleet` has the
workers' URLs. Every metric has the label `model_name`, as vLLM's do, and starts from zero. No label takes its
value from a request. [Monitoring](monitoring.md) has the PodMonitor, the dashboard and the alerts.

## The router

While workers serve several models, `model_name` is the older one's, until its last worker leaves rotation.
[The API](api.md) explains the routes and reasons.

{router}

## Workers

Most also have the label `role`. Figures cover all of an engine's ranks, and do not wait for a step as
vLLM's gauges do.

{workers}

Under the [upstream connector](connectors.md), a worker has only `kvbaton_requests_*` and this:

{upstream}

A worker also serves all of vLLM's own metrics. Of those,
`vllm:prompt_tokens_by_source_total{{source="external_kv_transfer"}}` counts the tokens that decode received.
"""


def page():
    router = Metrics(Blank(model_name="", members={}), Blank(waiting=0)).collect()
    return _PAGE.format(
        router=_table(map(_row, router)), workers=_table(_worker_rows(), "On"), upstream=_table([_upstream()])
    )


def _worker_rows():
    """A metric has one row, or one for each role where they differ."""
    roles = {}
    for role in ("prefill", "decode"):
        for family in _worker_families(role):
            roles.setdefault(_row(family, implied="role"), []).append(role)
    return sorted((*row, "both" if len(on) > 1 else on[0]) for row, on in roles.items())


def _worker_families(role):
    worker, requests = WorkerMetrics(), CountedRequests(None)
    REGISTRY.unregister(requests)
    worker.latest = Blank(compatibility=Blank(model=""), role=role), Counter()
    requests._state = Blank(
        vllm_config=Blank(model_config=Blank(served_model_name="")),
        engine_client=Blank(get_num_unfinished_requests=int),
    )
    return [*worker.collect(), *requests.collect()]


def _upstream():
    """Read from the source, since importing it would import vLLM."""
    nodes = ast.walk(ast.parse(Path(engine.__file__).with_name("upstream.py").read_text()))
    (call,) = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Gauge")
    name, text, labels = map(ast.literal_eval, call.args)
    gauge = GaugeMetricFamily(name, text, labels=labels)
    gauge.add_metric([""] * len(labels), 1)
    return _row(gauge)


def _row(family, implied=None):
    values = {}
    for sample in family.samples:
        for label, value in sample.labels.items():
            if label not in ("model_name", "le", implied):
                values.setdefault(label, {})[value] = None
    labels = "<br>".join(
        f"`{label}`" + (f": {', '.join(seen)}" if any(seen) else "") for label, seen in values.items()
    )
    name = family.name + ("_total" if family.type == "counter" else "")
    return f"`{name}`", family.type, labels, family.documentation


def _table(rows, *more):
    heads = ("Name", "Type", "Labels", "Meaning", *more)
    lines = [f"| {' | '.join(row)} |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(heads), *lines[1:]])
