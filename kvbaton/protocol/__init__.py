"""What the router, the workers and their ranks say to each other. Imports neither torch nor vLLM."""
