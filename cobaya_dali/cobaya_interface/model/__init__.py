"""Access to a Cobaya model's input, parameters and components."""
