"""A module for each format of checkpoint, with its reader and its writer."""
