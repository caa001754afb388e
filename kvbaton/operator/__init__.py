"""The Kubernetes operator: pure functions from a spec and what is observed, inside a thin kopf shell."""
