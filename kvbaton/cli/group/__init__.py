"""The nodes of one engine, which start, fail and drain as one. An engine on one node is a leader alone."""
