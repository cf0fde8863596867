"""Several runs at once: finding them, naming them, and comparing them."""
