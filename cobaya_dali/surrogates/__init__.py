"""Gaussian-process models of the theory and of the likelihoods, with their trust regions."""
