"""Finite-difference derivatives, and the Fisher and DALI tensors that follow from them."""
