"""Turns data files into micro-batches.

sources/ reads records, formats/ makes a conversation of each, encode/ makes that an Example of token ids and weights,
cache/ stores those, and packing.py lays a micro-batch of them out as a prefix tree. images/ serves all of these steps.
"""
