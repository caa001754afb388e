"""Where and how a request runs. No I/O and no clock, so the simulator runs the same code."""
