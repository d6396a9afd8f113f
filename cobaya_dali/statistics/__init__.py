"""The chi-square objective, best fits and profile likelihoods."""
