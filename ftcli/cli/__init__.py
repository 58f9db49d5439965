"""A small module per command: arguments and printing only."""
