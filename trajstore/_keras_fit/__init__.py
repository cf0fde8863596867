"""Keras's hooks, over the recorder."""
