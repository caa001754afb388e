# DeepSeek-V3.1 in W8A8 on four Atlas 800 A3 nodes: two prefill engines of DP 2 x TP 8, a node each, and one
# decode engine of DP 32 x TP 1 on two.
# Sizes, flags and variables are those of vllm-ascend's tutorial for this model, as of August 2026.
# From a checkpoint with fa_quant scales, decode keeps its latent as int8, with no change here.
# This has not run on an NPU. Its flags pass vllm-ascend's config check: see docs/ascend.md.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: deepseek-v3-1
spec:
  model: deepseek-ai/DeepSeek-V3.1
  accelerator: ascend
  ascend:
    generation: A3
  weights:
    persistentVolumeClaim: weights # one that all four nodes can mount
    subPath: DeepSeek-V3.1-w8a8-mtp-QuaRot
  startupSeconds: 3600
  router: {replicas: 2}
  # Where Volcano is installed, decode's two pods can be placed together or not at all:
  # scheduling: {gang: volcano}
  engineArgs:
    - --quantization=ascend
    - --trust-remote-code
    - --seed=1024
    - --max-model-len=65536
    - --no-enable-prefix-caching
    - --speculative-config
    - '{"method": "mtp", "num_speculative_tokens": 1}'
  # kvbaton sets HCCL's address, its interfaces and its expansion mode, and the allocator's settings.
  env:
    - {name: HCCL_CONNECT_TIMEOUT, value: 120}
    - {name: HCCL_EXEC_TIMEOUT, value: 204}
    - {name: OMP_NUM_THREADS, value: 10}
    - {name: OMP_PROC_BIND, value: "false"}
    - {name: TASK_QUEUE_ENABLE, value: 1}
    - {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: 30000}
    - {name: VLLM_RPC_TIMEOUT, value: 3600000}
  prefill:
    replicas: 2
    dataParallel: 2
    tensorParallel: 8
    expertParallel: true
    # One engine at a time is replaced, with no spare node.
    maxSurge: 0
    maxUnavailable: 1
    engineArgs:
      - --max-num-batched-tokens=16384
      - --max-num-seqs=8
      - --gpu-memory-utilization=0.9
      - --enforce-eager
    env:
      - {name: HCCL_BUFFSIZE, value: 256}
  # Its rollout needs two spare nodes. Without them, give it `strategy: Recreate`.
  decode:
    dataParallel: 32
    tensorParallel: 1
    expertParallel: true
    nodes: 2
    engineArgs:
      - --max-num-batched-tokens=256
      - --max-num-seqs=28
      - --gpu-memory-utilization=0.92
      - --compilation-config
      - '{"cudagraph_mode": "FULL_DECODE_ONLY"}'
      - --additional-config
      - '{"multistream_overlap_shared_expert": true, "finegrained_tp_config": {"lmhead_tensor_parallel_size": 16}}'
    env:
      - {name: HCCL_BUFFSIZE, value: 1100}
