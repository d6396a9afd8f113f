"""The sampler: adaptive importance sampling, with sequential Monte Carlo as its fallback."""
