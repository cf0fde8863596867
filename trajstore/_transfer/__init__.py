"""Histories in and out: import, export, convert, verify, recover."""
