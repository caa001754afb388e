# The operator chooses how many engines each role has, by the load. `kvbaton serve -f` runs one of each.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  accelerator: cpu
  autoscaling:
    prefill: {minReplicas: 1, maxReplicas: 3}
    decode: {minReplicas: 1, maxReplicas: 4}
    firstToken: 5s
    tokenGap: 200ms
    maxDevices: 6 # of both roles together. On a CPU, each rank counts as one
  engineArgs: [--max-model-len, "4096"]
