"""From files to micro-batches.

sources/ reads records, formats/ makes a conversation of each, encode/ makes that an Example of token ids and weights,
cache/ stores those, and packing.py lays a micro-batch of them out as a prefix tree.
"""
