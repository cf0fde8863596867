"""Which moments of training are stored, under what labels, and how to resume. No framework."""
