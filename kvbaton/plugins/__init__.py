"""What vLLM reaches through its entry points, and nothing else imports."""
