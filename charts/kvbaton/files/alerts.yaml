# Prometheus rules. docs/monitoring.md has each alert's cure, and the labels that targets need.
# The chart narrows every `model_deployment!=""` to its watchNamespace.
groups:
  - name: kvbaton
    rules:
      - alert: KvbatonRouterDown
        # A pod that was never placed is no target at all, so the engines stand in for it.
        expr: |-
          sum by (namespace, model_deployment) (
            up{model_deployment!="", component="router"} or 0 * up{model_deployment!=""}
          ) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.model_deployment }} answers.
          description: Clients cannot connect. The ModelDeployment's conditions say why its routers do not run.

      - alert: KvbatonNoDecodeWorker
        expr: |-
          max by (namespace, model_deployment) (
            kvbaton_router_ready_workers{model_deployment!="", role="decode"}
          ) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No decode worker of {{ $labels.model_deployment }} takes traffic.
          description: The ModelDeployment's conditions, and the router's /fleet, say what each worker is doing.

      - alert: KvbatonRequestsFailing
        expr: |-
          sum by (namespace, model_deployment) (
            rate(kvbaton_router_requests_total{model_deployment!="", outcome="failed"}[5m])
          ) / sum by (namespace, model_deployment) (
            rate(kvbaton_router_requests_total{model_deployment!="", outcome=~"served|failed"}[5m])
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ $labels.model_deployment }} fail.'
          description: Retries did not save them. The router's log names the worker and the stage.

      - alert: KvbatonStalled
        # A hung engine fails nothing: its clients give up. Cancelling an answer that has begun is normal.
        expr: |-
          (
            sum by (namespace, model_deployment) (rate(kvbaton_router_routes_total{model_deployment!=""}[5m]))
            + sum by (namespace, model_deployment) (
              rate(kvbaton_router_requests_total{model_deployment!="", outcome="served"}[5m])
            )
          ) / sum by (namespace, model_deployment) (
            rate(kvbaton_router_requests_total{model_deployment!="", outcome=~"served|cancelled"}[5m])
          ) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Clients of {{ $labels.model_deployment }} give up, and no answer begins.
          description: An engine hangs, or the wait is longer than clients' timeouts. `kvbaton top` shows where requests are.

      - alert: KvbatonOverloaded
        expr: |-
          sum by (namespace, model_deployment) (
            rate(kvbaton_router_requests_total{model_deployment!="", outcome="shed"}[5m])
          ) / sum by (namespace, model_deployment) (
            rate(kvbaton_router_requests_total{model_deployment!=""}[5m])
          ) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ $labels.model_deployment }} get a 429.'
          description: The router's queue is full. Add replicas of the role that the dashboard shows to be the limit.

      - alert: KvbatonHandoversFailing
        expr: |-
          sum by (namespace, model_deployment, instance) (
            rate(kvbaton_handovers_total{model_deployment!="", role="decode", outcome="failed"}[5m])
          ) / sum by (namespace, model_deployment, instance) (
            rate(kvbaton_handovers_total{model_deployment!="", role="decode", outcome=~"done|failed"}[5m])
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the hand-overs to {{ $labels.instance }} fail.'
          description: Retries hide this from clients, who only wait longer. `kvbaton verify` names the pair and the cause.

      - alert: KvbatonNotSplitting
        expr: |-
          sum by (namespace, model_deployment) (
            rate(kvbaton_router_fallbacks_total{model_deployment!="", reason=~"no_pair|failed"}[5m])
          ) / sum by (namespace, model_deployment) (
            rate(kvbaton_router_requests_total{model_deployment!="", outcome!="shed"}[5m])
          ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests to {{ $labels.model_deployment }} fall back to one engine.'
          description: No pair is ready, or hand-overs fail. `kvbaton verify` says which.
