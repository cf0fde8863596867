"""PyTorch's objects. Importing these modules does not import PyTorch."""
