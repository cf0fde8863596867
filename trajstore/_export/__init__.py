"""A frame as the files that other programs read."""
