"""Recording and resuming a live run: one session, and a folder for each trainer."""
