{{- /* Whoever may view or edit a namespace's workloads may do the same with its ModelDeployments. */}}
{{- if .Values.crd.manage }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kvbaton.uniqueName" . }}:view
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [kvbaton.io]
    resources: [modeldeployments, modeldeployments/status, modeldeployments/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "kvbaton.uniqueName" . }}:edit
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [kvbaton.io]
    resources: [modeldeployments, modeldeployments/scale]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
