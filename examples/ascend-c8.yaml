# Qwen3-32B in bfloat16 on one Atlas 800 A2 node: prefill of TP 2, and decode of TP 4 with a C8 cache.
# First put the model on the claim, and its scales: kvbaton calibrate Qwen3-32B --output qwen3-32b-kv-1.safetensors
# This has not run on an NPU. Its flags pass vllm-ascend's config check: see docs/ascend.md.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: chat
spec:
  model: Qwen/Qwen3-32B
  accelerator: ascend
  ascend:
    generation: A2
  weights:
    persistentVolumeClaim: weights
    subPath: Qwen3-32B
  engineArgs: [--max-model-len=32768]
  # A rollout needs spare NPUs for a whole engine, and this leaves two.
  prefill:
    tensorParallel: 2
    engineArgs: [--enforce-eager]
  decode:
    tensorParallel: 4
    strategy: Recreate
    kvCache: c8
    kvScales:
      persistentVolumeClaim: weights
      path: qwen3-32b-kv-1.safetensors
    engineArgs:
      - --compilation-config
      - '{"cudagraph_mode": "FULL_DECODE_ONLY"}'
