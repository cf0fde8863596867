"""Keeping an archive within a size, or to some of its frames, while it is being written."""
