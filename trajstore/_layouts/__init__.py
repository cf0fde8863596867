"""Frames and models as the members of a container."""
