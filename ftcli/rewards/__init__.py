"""Computes the built-in rewards, and runs the user's rewards, tools and environments in worker processes."""
