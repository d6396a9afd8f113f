"""The partition of a model into slow and fast blocks, and their evaluation."""
