"""A frame's tensors and models as pages and chunks."""
