"""Keras 3 on any backend, and Keras 2 as `tf_keras`."""
