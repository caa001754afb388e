"""Load for any OpenAI-compatible server, and what it measures: `kvbaton bench`, and `benchmarks/`."""
