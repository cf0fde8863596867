"""One reader for each kind of checkpoint. Each gives a `Checkpoint`, and runs no stored code."""
