"""Cobaya samplers."""
