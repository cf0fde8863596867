"""Importing other programs' checkpoints into a history."""
