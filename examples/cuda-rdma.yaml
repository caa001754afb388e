# Eight NVIDIA GPUs of 80 GB, with the cache sent over RDMA: two prefill engines of TP 2, one decode of TP 4.
# It needs NVIDIA's device plugin, and one that gives pods the RDMA devices.
# This has not run on a GPU. `make test-device` checks a node: see docs/devices.md.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen3-32b
spec:
  model: Qwen/Qwen3-32B
  accelerator: cuda
  prefill: {replicas: 2, tensorParallel: 2}
  decode: {tensorParallel: 4}
  kvTransfer:
    transport: rdma
  # RoCE's addresses belong to the node's interfaces. No NetworkPolicy covers a node's network.
  network:
    host: true
  engineArgs: [--max-model-len, 32768]
  resources:
    requests: {cpu: 8, memory: 64Gi}
    limits:
      rdma/hca: 1 # use the name that `kubectl describe node` shows
