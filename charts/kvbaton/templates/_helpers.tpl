{{/* A release's name has at most 53 characters, so nothing needs cutting. */}}
{{- define "kvbaton.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* For objects outside the release's namespace, where another release may have the same name. */}}
{{- define "kvbaton.uniqueName" -}}
kvbaton:{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{- define "kvbaton.selector" -}}
app.kubernetes.io/name: kvbaton
app.kubernetes.io/component: operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvbaton.labels" -}}
{{ include "kvbaton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes (list $ KIND). These are the names that scripts/images.sh gives. */}}
{{- define "kvbaton.image" -}}
{{- $root := first . }}
{{- $kind := last . }}
{{- $images := $root.Values.images }}
{{- $name := eq $kind "control" | ternary "kvbaton" (print "kvbaton-" $kind) }}
{{- $tag := $images.tag | default $root.Chart.AppVersion }}
{{- get $images $kind | default (printf "%s/%s:%s" (trimSuffix "/" $images.registry) $name $tag) }}
{{- end }}

{{/* Two operators on one resource would undo each other's work. */}}
{{- define "kvbaton.refuseOverlap" -}}
{{- $ours := .Values.watchNamespace }}
{{- range (lookup "apps/v1" "Deployment" "" "").items }}
  {{- $theirs := dig "annotations" "kvbaton.io/watches" "" .metadata }}
  {{- $isOurs := and (eq .metadata.namespace $.Release.Namespace) (eq .metadata.name (include "kvbaton.name" $)) }}
  {{- if and $theirs (not $isOurs) (not .metadata.deletionTimestamp) (or (not $ours) (has $theirs (list "*" $ours))) }}
    {{- $scope := eq $theirs "*" | ternary "all namespaces" (print "the namespace " $theirs) }}
    {{- fail (printf "the operator %s/%s already watches %s: upgrade or uninstall its release, or give each release a watchNamespace of its own" .metadata.namespace .metadata.name $scope) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What the dashboard and the alerts go by. A target's `role` would push aside the metrics' own. */}}
{{- define "kvbaton.targetLabels" -}}
- action: replace
  sourceLabels: [__meta_kubernetes_pod_label_kvbaton_io_deployment]
  targetLabel: model_deployment
- action: replace
  sourceLabels: [__meta_kubernetes_pod_label_kvbaton_io_role]
  targetLabel: component
- action: replace
  sourceLabels: [__meta_kubernetes_pod_name]
  targetLabel: instance
{{- end }}
