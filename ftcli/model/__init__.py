"""Loading a model and its adapter, quantising it, and saving it."""
