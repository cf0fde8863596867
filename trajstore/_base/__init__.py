"""Plain values and helpers that every layer shares."""
