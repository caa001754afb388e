"""The queries of the dashboard and the alerts, asked of a real Prometheus that scrapes a real fleet."""

import math
import re

import pytest

from tests.monitoring import prometheus
from tests.monitoring.prometheus import DASHBOARD, ROOT, RULES

pytestmark = pytest.mark.engine

VARIABLES = {"$namespace": "local", "$deployment": "chat", "$__rate_interval": "5m"}
PANELS = {
    f"{panel['title']}: {target['legendFormat']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}


def filled(query):
    return re.sub(r"\$\w+", lambda match: VARIABLES[match[0]], query)


def figures(ask, query):
    """Each series' labels and value. Prometheus takes 0 / 0 for data, but people do not."""
    found = [(each["metric"], float(each["value"][1])) for each in ask("query", query=query)["result"]]
    assert found, query
    assert all(math.isfinite(value) for _, value in found), found
    return found


@pytest.mark.parametrize("name", PANELS)
def test_every_query_of_the_dashboard_returns_data_with_the_labels_of_its_legend(ask, name):
    found = figures(ask, filled(PANELS[name]["expr"]))
    wanted = set(re.findall(r"{{(\w+)}}", PANELS[name]["legendFormat"]))
    assert all(set(labels) == wanted for labels, _ in found), found


def test_the_dashboard_shows_the_traffic_that_was_sent(ask):
    def value(name):
        return sum(value for _, value in figures(ask, filled(PANELS[name]["expr"])))

    assert [value(f"Ready {role} workers: {role}") for role in ("prefill", "decode")] == [1, 1]
    assert value("Served: served") == 1
    assert 0 < value("Link: bytes: sent") < value("Link: bytes: raw")
    assert 0 < value("Time to first token: p50") <= value("Time to first token: p99")
    assert value("Link: time on the wire: {{instance}}") > 0
    assert value("Tokens a second: generated") > 0
    assert value("Hand-overs: {{outcome}}") > 0


@pytest.mark.parametrize(
    ("metric", "titles"),
    [
        ("kvbaton_router_phase_seconds", ["Before the first token"]),
        ("kvbaton_handover_phase_seconds", ["A hand-over's phases", "Work on a hand-over's frames"]),
    ],
)
def test_the_dashboard_has_the_mean_of_every_phase(ask, metric, titles):
    queries = [filled(PANELS[f"{title}: {{{{phase}}}}"]["expr"]) for title in titles]
    shown = [labels["phase"] for query in queries for labels, _ in figures(ask, query)]
    assert sorted(shown) == ask("label/phase/values", **{"match[]": f"{metric}_count"})


def test_the_stacked_phases_add_up_to_a_hand_over(ask):
    stacked = figures(ask, filled(PANELS["A hand-over's phases: {{phase}}"]["expr"]))
    names = "|".join(labels["phase"] for labels, _ in stacked)
    # By the counters themselves, since `rate` extrapolates each young series in its own way.
    ((_, parts),) = figures(ask, f'sum(kvbaton_handover_phase_seconds_sum{{phase=~"{names}"}})')
    ((_, whole),) = figures(ask, "kvbaton_handover_duration_seconds_sum")
    assert 0 < parts == pytest.approx(whole, abs=1e-6)


def test_the_dashboard_offers_the_deployment(ask):
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        assert ask(f"label/{label}/values", **{"match[]": series}) == [VARIABLES[f"${variable['name']}"]]


@pytest.mark.parametrize("name", RULES)
def test_every_alert_measures_something_and_is_quiet(ask, name):
    for labels, _ in figures(ask, prometheus.without_threshold(RULES[name]["expr"])):
        assert (labels["namespace"], labels["model_deployment"]) == ("local", "chat")
    assert ask("query", query=RULES[name]["expr"])["result"] == []


def test_the_manual_lists_the_metrics_that_are_served(ask):
    served = {each["metric"] for each in ask("targets/metadata") if each["metric"].startswith("kvbaton_")}
    listed = set(re.findall(r"^\| `(kvbaton_\w+)`", (ROOT / "docs/metrics.md").read_text(), re.M))
    names = [{name.removesuffix("_total") for name in each} for each in (served, listed)]
    assert names[0] == names[1] - {"kvbaton_upstream_connector"}
