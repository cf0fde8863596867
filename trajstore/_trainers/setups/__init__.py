"""How a run is set up, and whether a script that resumes it still trains the same thing."""
