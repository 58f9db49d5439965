"""Engines decide where the weights live and how gradients become an update. They run on one or more ranks."""
