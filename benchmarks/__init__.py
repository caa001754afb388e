"""Each benchmark measures ours beside its yardstick in one run, and prints ratios."""
