"""The packed layout, as docs/format.md specifies it."""
