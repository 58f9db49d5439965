"""Loading a model, scoring tokens with it, and saving it."""
