"""Turning the frameworks' live objects into arrays, and putting arrays back into them."""
