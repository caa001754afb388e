"""The ModelDeployment, and the engine launch that follows from it. Imports neither torch nor vLLM."""
