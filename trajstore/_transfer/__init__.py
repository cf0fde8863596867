"""Histories in and out: import, export, convert."""
