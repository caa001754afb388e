"""Code that only vLLM's entry points reach."""
