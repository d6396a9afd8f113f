"""One forecast or comparison, from a Cobaya model to its result."""
