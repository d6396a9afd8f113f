"""A whole forecast, from a `Problem` to its verdict."""
