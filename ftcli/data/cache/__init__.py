"""Keeps each source's tokens in a cache on disk, and divides its rows into the training and evaluation splits."""
