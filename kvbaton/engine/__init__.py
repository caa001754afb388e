"""What both connectors share of vLLM."""
