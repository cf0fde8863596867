"""Recording and resuming Keras's `fit`."""
