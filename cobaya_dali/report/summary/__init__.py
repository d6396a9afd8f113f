"""The summary of a result: its marginals, intervals and other statistics."""
