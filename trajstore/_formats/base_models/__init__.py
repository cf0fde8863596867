"""Finding and opening the weights that an archive leaves outside itself."""
