"""Saving a `tf.data.Dataset` as frames, and loading it again."""
