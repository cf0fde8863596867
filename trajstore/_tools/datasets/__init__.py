"""All that knows tf.data: frames as a dataset, and any dataset as frames."""
