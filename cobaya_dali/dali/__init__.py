"""The DALI posterior and its diagnostics, which need no theory call."""
