"""Tensor in, tensor out: pack cache rows into wire bytes, and the reverse. Never imports vLLM."""
