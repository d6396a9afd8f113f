"""The inference problem: priors, measurements, settings and the budget of theory calls."""
