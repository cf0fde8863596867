"""Rebuilding the index of a damaged archive from whatever is left of it."""
