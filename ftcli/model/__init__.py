"""Loads a model and its adapter, quantises it, and saves it."""
