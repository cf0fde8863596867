"""Arrays to bytes and back, a chunk at a time. Knows nothing of files or frames."""
