"""Other programs' checkpoints into a history."""
