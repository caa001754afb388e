"""The source of the Grafana dashboard. `make generate` writes its JSON into the chart."""

import json
from dataclasses import dataclass

_OURS = 'namespace="$namespace", model_deployment="$deployment"'
_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS = 24
# All the options that Grafana's schema requires of each kind of panel.
_FIGURE = {
    "colorMode": "value",
    "graphMode": "none",
    "justifyMode": "auto",
    "orientation": "auto",
    "percentChangeColorMode": "standard",
    "reduceOptions": {"calcs": ["lastNotNull"]},
    "showPercentChange": False,
    "textMode": "value",
    "wideLayout": True,
}
_GRAPH = {
    "legend": {"calcs": [], "displayMode": "list", "placement": "bottom", "showLegend": True},
    "tooltip": {"mode": "multi", "sort": "desc"},
}


def now(metric, labels=""):
    return f"{metric}{{{', '.join(filter(None, [_OURS, labels]))}}}"


def total(series, by=""):
    return f"sum by ({by}) ({series})" if by else f"sum({series})"


def rate(metric, labels="", by=""):
    return total(f"rate({now(metric, labels)}[$__rate_interval])", by)


def mean(histogram, labels="", by=""):
    return f"{rate(f'{histogram}_sum', labels, by)} / {rate(f'{histogram}_count', labels, by)}"


def quantile(share, histogram, labels="", by=""):
    buckets = rate(f"{histogram}_bucket", labels, f"le, {by}" if by else "le")
    return f"histogram_quantile({share}, {buckets})"


def percentiles(histogram, labels=""):
    return {f"p{percent}": quantile(percent / 100, histogram, labels) for percent in (50, 90, 99)}


@dataclass(frozen=True)
class Panel:
    title: str
    description: str
    unit: str
    queries: dict[str, str]  # by legend
    stacked: bool = False
    # A single figure, which is red below this.
    floor: float | None = None
    # What a single figure says when it has no data and that is no fault.
    idle: str = ""


PREFILL, DECODE = 'component="prefill"', 'component="decode"'
REQUESTS = "kvbaton_router_requests_total"
FIRST_TOKEN = "kvbaton_router_time_to_first_token_seconds"
REQUEST_PHASES = "kvbaton_router_phase_seconds"
PHASES = "kvbaton_handover_phase_seconds"
BYTES = "kvbaton_transfer_bytes_total"
SERVED, ANSWERED = 'outcome="served"', 'outcome=~"served|failed|shed"'
WIRE = 'phase="wire"'


def _ready(role):
    # The least, since a router that misses a worker cannot use it.
    query = "min({})".format(now("kvbaton_router_ready_workers", f'role="{role}"'))
    return Panel(f"Ready {role} workers", "As the routers see them.", "none", {role: query}, floor=1)


WORKING = [
    [
        Panel(
            "Routers up",
            "Those that answer a scrape.",
            "none",
            {"routers": total(now("up", 'component="router"'))},
            floor=1,
        ),
        _ready("prefill"),
        _ready("decode"),
        Panel(
            "Served",
            "Of the requests that were served, failed or got a 429.",
            "percentunit",
            {"served": f"{rate(REQUESTS, SERVED)} / ({rate(REQUESTS, ANSWERED)} > 0)"},
            floor=0.99,
            idle="None answered",
        ),
    ],
    [
        Panel(
            "Requests",
            "By how they ended. Refused is a 4xx, and shed a 429.",
            "reqps",
            {"{{outcome}}": rate(REQUESTS, by="outcome")},
            stacked=True,
        ),
        Panel(
            "Split or whole",
            "A fallback was to be split, and ran on one engine.",
            "reqps",
            {
                "{{route}}": rate("kvbaton_router_routes_total", by="route"),
                "fallback: {{reason}}": rate("kvbaton_router_fallbacks_total", by="reason"),
            },
        ),
        Panel(
            "Hand-overs",
            "As decode saw them end. It did not need a dropped one.",
            "ops",
            {"{{outcome}}": rate("kvbaton_handovers_total", DECODE, "outcome")},
            stacked=True,
        ),
        Panel(
            "Faults",
            "Most are retried or resumed, so that the client sees none.",
            "ops",
            {
                "failed in {{stage}}": rate("kvbaton_router_failures_total", by="stage"),
                "interrupted": rate("kvbaton_router_interruptions_total"),
                "lease expired": rate("kvbaton_leases_expired_total"),
                "turned away": rate("kvbaton_router_rejections_total"),
            },
        ),
    ],
]

SPEED = [
    [
        Panel("Time to first token", "Of streams, at the router.", "s", percentiles(FIRST_TOKEN)),
        Panel(
            "Gap between tokens",
            "In the decode engines.",
            "s",
            percentiles("vllm:inter_token_latency_seconds", DECODE),
        ),
        Panel(
            "Whole request",
            "From its arrival to its last token.",
            "s",
            percentiles("kvbaton_router_request_duration_seconds"),
        ),
        Panel(
            "Tokens a second",
            "Prompts' tokens count where they were computed, and not where they were cached or received.",
            "short",
            {
                "prompt, on {{component}}": rate(
                    "vllm:prompt_tokens_by_source_total", 'source="local_compute"', "component"
                ),
                "generated": rate("vllm:generation_tokens_total", DECODE),
            },
        ),
    ]
]

TIME = [
    [
        Panel(
            "Before the first token",
            "Means. A long queue points to decode, a long prefill to prefill, and a long handover_tail "
            "to the link or to decode's steps.",
            "s",
            {"{{phase}}": mean(REQUEST_PHASES, by="phase")},
            stacked=True,
        ),
        Panel(
            "A hand-over's phases",
            "Means, one after the other. Frames flow while prefill computes, so they include waiting for it.",
            "s",
            {"{{phase}}": mean(PHASES, 'phase=~"prefill_wait|room_wait|frames|commit"', "phase")},
            stacked=True,
        ),
        Panel(
            "Work on a hand-over's frames",
            "Means. The three overlap, so the longest sets the pace.",
            "s",
            {"{{phase}}": mean(PHASES, 'phase=~"pack|wire|unpack"', "phase")},
        ),
    ],
    [
        Panel(
            "Before the first token: p99",
            "Of each phase by itself, so they do not add up.",
            "s",
            {"{{phase}}": quantile(0.99, REQUEST_PHASES, by="phase")},
        ),
        Panel(
            "A hand-over's phases: p99",
            "Of each phase by itself, so they do not add up.",
            "s",
            {"{{phase}}": quantile(0.99, PHASES, by="phase")},
        ),
        Panel(
            "Whole hand-over",
            "From the request's arrival at decode until its KV can be used, so with prefill's computing.",
            "s",
            percentiles("kvbaton_handover_duration_seconds"),
        ),
    ],
]

LIMITS = [
    [
        Panel(
            "Prefill: requests waiting",
            "If this stays above 0 while decode's cache has room, add prefill replicas.",
            "none",
            {"{{instance}}": total(now("vllm:num_requests_waiting", PREFILL), "instance")},
        ),
        Panel(
            "Link: time on the wire",
            "Seconds of reading in each second, by decode worker. From 100% on, hand-overs share the link.",
            "percentunit",
            {"{{instance}}": rate(f"{PHASES}_sum", WIRE, "instance")},
        ),
        Panel(
            "Decode: cache in use",
            "Near 100%, requests wait in the router or are preempted: add decode replicas.",
            "percentunit",
            {"{{instance}}": f"max by (instance) ({now('vllm:kv_cache_usage_perc', DECODE)})"},
        ),
    ],
    [
        Panel(
            "Prefill: prefix cache hits",
            "The share of prompts' tokens that needed no computing.",
            "percentunit",
            {
                "{{instance}}": f"{rate('vllm:prefix_cache_hits_total', PREFILL, 'instance')}"
                f" / {rate('vllm:prefix_cache_queries_total', PREFILL, 'instance')}"
            },
        ),
        Panel(
            "Link: bytes",
            "Sent is the traffic, and raw what it would be with no codec. "
            "While reading is the speed that one hand-over gets.",
            "Bps",
            {
                "sent": rate(BYTES, DECODE),
                "raw": rate("kvbaton_transfer_raw_bytes_total"),
                "while reading": f"{rate(BYTES, DECODE)} / ({rate(f'{PHASES}_sum', WIRE)} > 0)",
            },
        ),
        Panel(
            "Decode: requests",
            "Those in the routers' queues wait for room on decode.",
            "none",
            {
                "running": total(now("vllm:num_requests_running", DECODE)),
                "queued in routers": total(now("kvbaton_router_queued")),
                "preempted a minute": f"60 * {rate('vllm:num_preemptions_total', DECODE)}",
            },
        ),
    ],
]

SECTIONS = {
    "Is it working?": WORKING,
    "How fast is it?": SPEED,
    "Where does the time go?": TIME,
    "Is prefill, the link or decode the limit?": LIMITS,
}


def dashboard():
    """The text of the JSON file, with a line for each panel."""
    whole = {
        "uid": "kvbaton",
        "title": "kvbaton",
        "description": "Generated from scripts/dashboard.py by `make generate`.",
        "tags": ["kvbaton", "vllm"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {
            "list": [
                {"name": "datasource", "label": "Prometheus", "type": "datasource", "query": "prometheus"},
                _choice("namespace", 'up{model_deployment!=""}', "namespace"),
                _choice("deployment", 'up{namespace="$namespace", model_deployment!=""}', "model_deployment"),
            ]
        },
        "panels": [],
    }
    panels = (json.dumps({"id": number, **panel}) for number, panel in enumerate(_panels(), 1))
    listed = "[\n    " + ",\n    ".join(panels) + "\n  ]"
    return json.dumps(whole, indent=2).replace('"panels": []', f'"panels": {listed}') + "\n"


def _choice(name, series, label):
    query = f"label_values({series}, {label})"
    return {"name": name, "type": "query", "datasource": _SOURCE, "query": query, "refresh": 2, "sort": 1}


def _panels():
    top = 0
    for title, rows in SECTIONS.items():
        place = {"x": 0, "y": top, "w": _COLUMNS, "h": 1}
        yield {"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": place}
        top += 1
        for row in rows:
            width, height = _COLUMNS // len(row), 8 if row[0].floor is None else 4
            for index, panel in enumerate(row):
                yield _panel(panel) | {"gridPos": {"x": index * width, "y": top, "w": width, "h": height}}
            top += height


def _panel(panel):
    is_figure = panel.floor is not None
    defaults = {"unit": panel.unit, "min": 0}
    if is_figure:
        steps = [{"color": "red", "value": None}, {"color": "green", "value": panel.floor}]
        defaults |= {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": steps}}
        if panel.idle:
            result = {"text": panel.idle, "color": "text"}
            defaults["mappings"] = [{"type": "special", "options": {"match": "null", "result": result}}]
    else:
        stacking = {"mode": "normal" if panel.stacked else "none"}
        look = {"fillOpacity": 40 if panel.stacked else 0, "showPoints": "never", "stacking": stacking}
        defaults |= {"color": {"mode": "palette-classic"}, "custom": look}
    return {
        "type": "stat" if is_figure else "timeseries",
        "title": panel.title,
        "description": panel.description,
        "datasource": _SOURCE,
        "targets": [
            {
                "refId": name,
                "expr": query,
                "legendFormat": legend,
                "instant": is_figure,
                "range": not is_figure,
            }
            for name, (legend, query) in zip("ABCDEF", panel.queries.items(), strict=False)
        ],
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": _FIGURE if is_figure else _GRAPH,
    }
