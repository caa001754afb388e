{{- /* `--reuse-values` from a release that had no such section leaves it out. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := include "kvbaton.labels" . | fromYaml | merge (dict "app.kubernetes.io/component" "monitoring") }}
{{- $labels = merge (deepCopy ($monitoring.labels | default dict)) $labels }}
{{- if $monitoring.podMonitor }}
{{- if not $monitoring.scrapers }}
{{- fail "monitoring.podMonitor needs monitoring.scrapers, or a NetworkPolicy keeps Prometheus from the engines: give its pods' namespace and their label app.kubernetes.io/name, as in --set 'monitoring.scrapers={monitoring/prometheus}'" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespace }}
    matchNames: [{{ quote . }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: kvbaton
  podMetricsEndpoints:
    - port: http
      relabelings:
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_kvbaton_io_role]
          regex: router
        {{- include "kvbaton.targetLabels" . | nindent 8 }}
    - port: engine
      relabelings:
        # Of an engine's pods, only the first has a server.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_label_apps_kubernetes_io_pod_index]
          regex: "0"
        {{- include "kvbaton.targetLabels" . | nindent 8 }}
{{- end }}
{{- if $monitoring.alerts }}
{{- $rules := .Files.Get "files/alerts.yaml" }}
{{- with .Values.watchNamespace }}
{{- $rules = replace `{model_deployment!=""` (printf `{namespace=%q, model_deployment!=""` .) $rules }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- fromYaml $rules | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (deepCopy $labels) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  kvbaton.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
