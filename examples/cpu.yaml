# The quick start: one prefill and one decode engine, on CPUs.
#   On this machine:  kvbaton serve -f examples/cpu.yaml
#   On a cluster:     kubectl apply -f examples/cpu.yaml
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  accelerator: cpu
  # Of each engine pod, so only a cluster reads it. An engine starts a thread for each CPU of its limit.
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {cpu: 1}
