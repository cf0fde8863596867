"""Frames and models as stored bytes, in each format."""
