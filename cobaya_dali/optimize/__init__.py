"""Local optimisers and Laplace approximations."""
