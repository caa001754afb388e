"""Serve language models with prefill and decode on separate vLLM engines."""
