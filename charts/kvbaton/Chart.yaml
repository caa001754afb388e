apiVersion: v2
name: kvbaton
description: Serve language models with prefill and decode on separate vLLM engines
type: application
version: 0.1.0
appVersion: 0.1.0
# CEL rules in CRDs are stable from here on, and a StatefulSet's pods carry their index as a label.
kubeVersion: ">=1.29.0-0"
keywords: [llm, vllm, inference, ascend]
