"""TensorFlow's variables, trackable objects and dataset elements."""
