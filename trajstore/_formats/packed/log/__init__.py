"""Commits, pages and the index. Knows no tensor."""
