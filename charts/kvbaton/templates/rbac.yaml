{{- $kind := .Values.watchNamespace | empty | ternary "ClusterRole" "Role" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvbaton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "kvbaton.uniqueName" . }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
rules:
  - apiGroups: [kvbaton.io]
    resources: [modeldeployments]
    verbs: [get, list, watch]
  - apiGroups: [kvbaton.io]
    resources: [modeldeployments/status]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [statefulsets, deployments, controllerrevisions]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services, serviceaccounts]
    verbs: [get, list, watch, create, patch, delete]
  # Without `escalate` and `bind`, it can give routers only rights that it holds itself.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # It makes each deployment's Secret, and reads none.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # Only an Event tells of a failed mount, or of a pod that was refused.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "kvbaton.uniqueName" . }}
  {{- with .Values.watchNamespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "kvbaton.uniqueName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvbaton.name" . }}
    namespace: {{ .Release.Namespace | quote }}
