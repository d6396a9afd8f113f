"""The formats in which results are stored."""
