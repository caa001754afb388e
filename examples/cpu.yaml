# kvbaton serve -f examples/cpu.yaml
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
