"""Cosmological observables and their noise, in NumPy and SciPy alone."""
