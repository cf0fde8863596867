"""Recording and resuming Lightning's `fit`."""
