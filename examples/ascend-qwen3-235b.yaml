# Qwen3-235B-A22B in W8A8 on three Atlas 800 A3 nodes: prefill DP 2 x TP 8 on one, decode DP 8 x TP 4 on two.
# Sizes, flags and variables are those of vllm-ascend's tutorial for this model, as of August 2026.
# From a checkpoint with C8 scales, decode keeps its cache as int8, with no change here.
# This has not run on an NPU. Its flags pass vllm-ascend's config check: see docs/ascend.md.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: qwen3-235b
spec:
  model: Qwen/Qwen3-235B-A22B
  accelerator: ascend
  ascend:
    generation: A3
  weights:
    hostPath: /data/weights # on every node
    subPath: Qwen3-235B-A22B-w8a8-rot
  startupSeconds: 3600
  engineArgs:
    - --quantization=ascend
    - --trust-remote-code
    - --max-model-len=40960
    - --gpu-memory-utilization=0.9
    - --no-enable-prefix-caching
    - --additional-config
    - '{"enable_fused_mc2": 1}'
  # kvbaton sets HCCL's address, its interfaces and its expansion mode, and the allocator's settings.
  env:
    - {name: OMP_NUM_THREADS, value: 1}
    - {name: TASK_QUEUE_ENABLE, value: 1}
  # A rollout needs spare nodes for a whole engine. Without them, give the role `strategy: Recreate`.
  prefill:
    dataParallel: 2
    tensorParallel: 8
    expertParallel: true
    engineArgs: [--max-num-batched-tokens=16384, --max-num-seqs=24, --enforce-eager]
    env:
      - {name: HCCL_BUFFSIZE, value: 512}
  decode:
    dataParallel: 8
    tensorParallel: 4
    expertParallel: true
    nodes: 2
    engineArgs:
      - --max-num-batched-tokens=512
      - --max-num-seqs=128
      - --compilation-config
      - '{"cudagraph_mode": "FULL_DECODE_ONLY"}'
    env:
      - {name: HCCL_BUFFSIZE, value: 1024}
