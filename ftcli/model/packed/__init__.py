"""Keeps frozen weights in 4 or 8 bits, and unpacks a piece at a time whenever they are used."""
