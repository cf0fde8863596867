"""Whole archives: convert, export, verify and recover."""
