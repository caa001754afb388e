# The router chooses for each request whether to split it, and whether its cache travels as int8.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  accelerator: cpu
  prefill: {replicas: 2}
  kvTransfer: {codec: auto}
  router:
    split: auto
    maxQueue: 32 # may wait for room on decode; any more get a 429
  engineArgs: [--max-model-len, "4096"]
