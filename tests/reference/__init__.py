"""Reference solutions and toy models, which tests and benchmarks share."""
