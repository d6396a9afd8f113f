"""The cache of theory calls on disk."""
