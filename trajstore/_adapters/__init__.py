"""Between frameworks' objects and plain arrays. A framework is imported only to rebuild a model."""
