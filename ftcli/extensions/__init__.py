"""Features that plug into the forward pass and the training step, each by a subclass of forward/extension.py.

An extension imports no other extension, and only build/forward.py imports any.
"""
