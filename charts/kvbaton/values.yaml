# README.md describes each of these.

images:
  registry: localhost
  tag: "" # the chart's appVersion
  # Whole references, each in place of the one made from the registry and the tag.
  control: ""
  cpu: ""
  cuda: ""
  ascend-a2: ""
  ascend-a3: ""

watchNamespace: "" # all of them

crd:
  manage: true

logFormat: text # the operator's own

monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  scrapers: [] # such as [monitoring/prometheus]
  labels: {}

# For the operator's own pod. A ModelDeployment has these settings for its pods.
imagePullSecrets: []
resources:
  requests:
    cpu: 100m
    memory: 256Mi
nodeSelector: {}
tolerations: []
affinity: {}
