"""Other programs' checkpoint files: importing them, and exporting frames as them."""
