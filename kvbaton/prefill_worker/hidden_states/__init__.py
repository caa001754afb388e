"""Exports the hidden states that vLLM's `extract_hidden_states` leaves in a cache of their own."""
