"""What the Keras callbacks do, apart from being callbacks."""
