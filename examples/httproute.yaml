# A model behind a Gateway that you already run. kvbaton itself needs none.
# First: kubectl create secret generic chat-api --from-literal key="$(openssl rand -hex 32)"
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  accelerator: cpu
  apiKeySecret: {name: chat-api, key: key}
  router: {replicas: 2}
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {cpu: 1}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs:
    - name: public # your Gateway
  hostnames: [chat.example.com]
  rules:
    - matches:
        # The API alone, so that /metrics, /fleet and /probe stay inside the cluster.
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: chat, port: 8000} # the Service has the ModelDeployment's name
      # It bounds the whole answer, so a gateway's default would cut long streams.
      timeouts:
        request: 1h
