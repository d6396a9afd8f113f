"""Readers of finished chains."""
