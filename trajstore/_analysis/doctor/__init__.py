"""Looking through a run for signs that it went wrong."""
