"""Array helpers, Gaussians and machine resources, with no knowledge of a forecast."""
