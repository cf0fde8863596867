"""Recording and resuming Keras's `fit` under Ray Train and Tune."""
