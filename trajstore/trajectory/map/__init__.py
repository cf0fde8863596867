"""`run.map`: a function over frames, on threads, processes or a Ray cluster."""
