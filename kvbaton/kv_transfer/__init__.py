"""The hand-over itself, with no engine in sight. Never imports vLLM."""
