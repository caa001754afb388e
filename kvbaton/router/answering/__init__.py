"""One request's way to its answer: attempts, hand-overs and resuming, and the router's own probes."""
