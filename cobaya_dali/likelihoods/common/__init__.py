"""Helpers that several likelihoods share."""
