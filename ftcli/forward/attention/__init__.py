"""Attention over a prefix tree. dispatch.py chooses among the kernels flex.py, cascade.py and masked.py."""
