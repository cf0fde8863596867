"""Frames, labels and groups, and the writer that commits them. Arrays only."""
