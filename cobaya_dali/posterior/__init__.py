"""The loop that estimates the true posterior, as stages over an explicit state."""
