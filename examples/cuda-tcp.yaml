# Two NVIDIA GPUs on any pod network. It needs NVIDIA's device plugin.
# This has not run on a GPU. `make test-device` checks a node: see docs/devices.md.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen3-8b
spec:
  model: Qwen/Qwen3-8B
  accelerator: cuda
  kvTransfer:
    transport: tcp
  engineArgs: [--max-model-len, 16384]
  resources:
    requests: {cpu: 4, memory: 32Gi}
  # For a gated model: kubectl create secret generic hub --from-literal token=...
  # weights:
  #   tokenSecret: {name: hub, key: token}
