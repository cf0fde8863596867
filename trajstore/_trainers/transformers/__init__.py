"""Recording and resuming Hugging Face's `Trainer`."""
