"""What a fleet can serve: traces of requests, the costs of engines, and a simulator of both."""
