{{- /* The check lists the whole cluster's Deployments, which someone who may not manage the CRD may not do. */}}
{{- if .Values.crd.manage }}{{ include "kvbaton.refuseOverlap" . }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvbaton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvbaton.labels" . | nindent 4 }}
  annotations:
    kvbaton.io/watches: {{ .Values.watchNamespace | default "*" | quote }}
spec:
  # Never two at once. Requests do not pass through it, so a gap costs none.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "kvbaton.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvbaton.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "kvbaton.name" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ include "kvbaton.image" (list . "control") | quote }}
          imagePullPolicy: IfNotPresent
          args:
            - operator
            {{- with .Values.watchNamespace }}
            - --namespace={{ . }}
            {{- end }}
            {{- range list "control" "cpu" "cuda" "ascend-a2" "ascend-a3" }}
            - {{ printf "--image=%s=%s" . (include "kvbaton.image" (list $ .)) | quote }}
            {{- end }}
            - --health-port=8080
            {{- range (.Values.monitoring).scrapers }}
            - --scraper={{ . }}
            {{- end }}
            {{- with .Values.logFormat }}
            - --log-format={{ . }}
            {{- end }}
          env:
            - name: KVBATON_POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: KVBATON_POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # Where Ascend's container runtime is a node's default, this keeps the NPUs out of the pod.
            - name: ASCEND_VISIBLE_DEVICES
              value: void
          ports:
            - name: health
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir:
            sizeLimit: 16Mi
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
