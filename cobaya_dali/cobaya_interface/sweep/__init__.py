"""Sweeps over configurations and models."""
