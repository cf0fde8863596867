"""Archives whose frames lie in files that can be deleted, so that room can be won back."""
