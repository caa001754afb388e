"""Each alert under `promtool test rules`: when it fires, and when it must not."""

import re

import pytest
import yaml

from tests.monitoring.prometheus import ALERTS, MANUAL, RULES, promtool

OURS = {"namespace": "models", "model_deployment": "chat"}
# A value for each minute.
ONE, ZERO = "1x40", "0x40"
BRIEFLY = "0x10 600x30"  # a burst, and then no more


def each_minute(count):
    return f"0+{count}x40"


def up(component, values, instance="a"):
    return "up", {"component": component, "instance": instance}, values


def ready(role, values, instance="a"):
    return "kvbaton_router_ready_workers", {"role": role, "instance": instance}, values


def requests(outcome, values):
    return "kvbaton_router_requests_total", {"outcome": outcome}, values


def handovers(outcome, values, instance="decode-0"):
    return "kvbaton_handovers_total", {"role": "decode", "outcome": outcome, "instance": instance}, values


def routes(values):
    return "kvbaton_router_routes_total", {"route": "split"}, values


def fallbacks(reason, values):
    return "kvbaton_router_fallbacks_total", {"reason": reason}, values


SERVED = requests("served", each_minute(90))
# Per alert: the series under which it fires, with its summary; then those under which it never does.
CASES = {
    "KvbatonRouterDown": (
        [
            ([up("router", ZERO), up("decode", ONE)], "No router of chat answers."),
            ([up("decode", ONE)], "No router of chat answers."),
        ],
        [[up("router", ZERO), up("router", ONE, "b"), up("decode", ZERO)], [up("router", "1x9 0 0 1x30")]],
    ),
    "KvbatonNoDecodeWorker": (
        [([ready("decode", ZERO), ready("prefill", ONE)], "No decode worker of chat takes traffic.")],
        [
            [ready("decode", ONE), ready("prefill", ZERO)],
            [ready("decode", ONE), ready("decode", ZERO, "a new router")],
            [ready("decode", "0x8 1x32")],
        ],
    ),
    "KvbatonRequestsFailing": (
        [
            (
                [SERVED, requests("failed", each_minute(10)), requests("refused", each_minute(900))],
                "10% of the requests to chat fail.",
            )
        ],
        [
            [SERVED, requests("failed", each_minute(4))],
            [SERVED, requests("failed", BRIEFLY)],
            [requests("served", ZERO), requests("failed", ZERO)],
        ],
    ),
    "KvbatonStalled": (
        [
            (
                [routes(ZERO), requests("served", ZERO), requests("cancelled", each_minute(8))],
                "Clients of chat give up, and no answer begins.",
            )
        ],
        [
            [routes(ZERO), requests("served", ZERO), requests("cancelled", ZERO)],
            [routes(ZERO), requests("served", ZERO), requests("cancelled", BRIEFLY)],
            [routes(each_minute(8)), requests("served", ZERO), requests("cancelled", each_minute(8))],
            [routes(ZERO), requests("served", each_minute(1)), requests("cancelled", each_minute(1))],
        ],
    ),
    "KvbatonOverloaded": (
        [([SERVED, requests("shed", each_minute(10))], "10% of the requests to chat get a 429.")],
        [[SERVED, requests("shed", each_minute(4))], [SERVED, requests("shed", BRIEFLY)]],
    ),
    "KvbatonHandoversFailing": (
        [
            (
                [
                    *(handovers(outcome, each_minute(5)) for outcome in ("done", "failed")),
                    handovers("done", each_minute(900), "decode-1"),
                    handovers("failed", ZERO, "decode-1"),
                ],
                "50% of the hand-overs to decode-0 fail.",
            )
        ],
        [
            [*(handovers(each, each_minute(50)) for each in ("done", "dropped")), handovers("failed", ZERO)],
            [handovers("done", each_minute(50)), handovers("failed", BRIEFLY)],
        ],
    ),
    "KvbatonNotSplitting": (
        [
            (
                [SERVED, fallbacks("no_pair", each_minute(45))],
                "50% of the requests to chat fall back to one engine.",
            )
        ],
        [
            [SERVED, fallbacks("unsplittable", each_minute(90)), fallbacks("failed", each_minute(8))],
            [SERVED, fallbacks("no_pair", BRIEFLY)],
        ],
    ),
}


def check(tmp_path, series, moments):
    def named(name, labels):
        return name + "{" + ",".join(f'{key}="{value}"' for key, value in (OURS | labels).items()) + "}"

    inputs = [{"series": named(name, labels), "values": values} for name, labels, values in series]
    # Other software's targets have `up` too.
    inputs.append({"series": 'up{namespace="other", component="router"}', "values": ZERO})
    test = {"interval": "1m", "input_series": inputs, "alert_rule_test": moments}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules found" in promtool("check", "rules", "--lint-fatal", ALERTS)


@pytest.mark.parametrize("name", RULES)
def test_it_fires_on_a_lasting_fault(name, tmp_path):
    rule = RULES[name]
    for series, summary in CASES[name][0]:
        labels = OURS | rule["labels"] | ({"instance": "decode-0"} if "instance" in rule["expr"] else {})
        alert = {"exp_labels": labels, "exp_annotations": rule["annotations"] | {"summary": summary}}
        check(tmp_path, series, [{"eval_time": "15m", "alertname": name, "exp_alerts": [alert]}])


@pytest.mark.parametrize("name", RULES)
def test_it_is_silent_on_a_brief_or_harmless_one(name, tmp_path):
    for series in CASES[name][1]:
        check(tmp_path, series, [{"eval_time": f"{minute}m", "alertname": name} for minute in range(40)])


def test_each_has_a_cure_in_the_manual():
    assert re.findall(r"^\| `(Kvbaton\w+)` \| (\w+) \|", MANUAL, re.M) == [
        (name, rule["labels"]["severity"]) for name, rule in RULES.items()
    ]
