"""Writing and restoring on every rank of a sharded run. Rank 0 decides, and the others serve it."""
