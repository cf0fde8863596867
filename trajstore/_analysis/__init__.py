"""Questions put to frames. NumPy only."""
