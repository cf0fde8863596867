"""Recording and resuming a training loop that the user has written."""
