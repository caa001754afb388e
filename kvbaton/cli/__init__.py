"""The commands, and the local supervisor behind `serve`. Imports neither torch nor vLLM."""
