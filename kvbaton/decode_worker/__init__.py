"""The decode side of a hand-over. Only `connector` imports vLLM."""
