"""Bytes in files and at URLs. Knows nothing of archives."""
