"""Tools that read or write a whole archive: convert, verify and recover; saved datasets."""
