"""Any `tf.data.Dataset`, stored as frames."""
