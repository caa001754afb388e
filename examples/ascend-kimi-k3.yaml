# Kimi K3 in W4A8 on eight Atlas 800 A3 nodes, with images and DSpark: each role is one engine of
# DP 4 x TP 16 on four.
# Sizes, flags and variables are those of vllm-ascend's tutorial for this model in release 0.26, spelt as 0.35
# takes them, less those for its own connector. Decode keeps the recompute scheduler that kvbaton turns on and
# that tutorial leaves off, so that the router can resume a preempted answer.
# This has not run on an NPU. Its flags pass vllm-ascend's config check: see docs/ascend.md.
apiVersion: kvbaton.io/v1alpha1
kind: ModelDeployment
metadata:
  name: kimi-k3
spec:
  model: moonshotai/Kimi-K3
  accelerator: ascend
  ascend:
    generation: A3
  weights:
    persistentVolumeClaim: weights # one that all eight nodes can mount
    subPath: Kimi-K3-w4a8 # Eco-Tech/Kimi-K3-w4a8, from ModelScope
  # The tutorial warns that this draft's tokens are seldom accepted after prompts of 20,000 tokens or more.
  draftWeights:
    persistentVolumeClaim: weights
    subPath: Kimi-K3-DSpark
  startupSeconds: 3600
  router: {replicas: 2}
  engineArgs:
    - --quantization=ascend
    - --trust-remote-code
    - --safetensors-load-strategy=prefetch
    - --seed=1024
    - --max-model-len=133120
    - --max-num-batched-tokens=8192
    - --max-num-seqs=16
    - --gpu-memory-utilization=0.9
    - --enable-prefix-caching
    - --tokenizer-mode=kimi_k3
    - --reasoning-parser=kimi_k3
    - --enable-auto-tool-choice
    - --tool-call-parser=kimi_k3
    - --mm-encoder-tp-mode=data
    - --skip-mm-profiling
    - --limit-mm-per-prompt
    - '{"image": 2}'
    - --speculative-config
    - >-
      {"method": "dspark", "model": "Inferact/Kimi-K3-DSpark", "num_speculative_tokens": 7,
      "draft_tensor_parallel_size": 16, "draft_sample_method": "greedy", "max_model_len": 4096,
      "enforce_eager": true}
    - --additional-config
    - '{"multistream_overlap_shared_expert": true}'
  # kvbaton sets HCCL's address, its interfaces and its expansion mode, and the allocator's settings.
  env:
    - {name: HCCL_BUFFSIZE, value: 1024}
    - {name: VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, value: 30000}
  # Either role's rollout needs four spare nodes. Without them, give it `strategy: Recreate`.
  prefill:
    dataParallel: 4
    tensorParallel: 16
    expertParallel: true
    nodes: 4
    engineArgs:
      - --enforce-eager
      - --additional-config
      - '{"enable_flashcomm1": true}'
    env:
      - {name: HCCL_OP_EXPANSION_MODE, value: AI_CPU} # HCCL's own default, where ours is AIV
  decode:
    dataParallel: 4
    tensorParallel: 16
    expertParallel: true
    nodes: 4
    engineArgs:
      - --compilation-config
      - '{"cudagraph_mode": "FULL_DECODE_ONLY"}'
