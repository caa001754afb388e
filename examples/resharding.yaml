# Three prefill ranks hand over to either of two decode engines of one rank.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  accelerator: cpu
  prefill:
    replicas: 1
    tensorParallel: 3
  decode:
    replicas: 2
    tensorParallel: 1
    kvCache: auto
    engineArgs: [--max-num-seqs, "16"]
  kvTransfer:
    codec: c8
    transport: auto
  router:
    split: always
  engineArgs: [--max-model-len, "4096"]
