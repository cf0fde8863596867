"""Named bytes in files. Knows nothing of models or frames."""
