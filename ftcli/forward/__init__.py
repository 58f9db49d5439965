"""The forward pass: a micro-batch goes in, and a score for each trained token comes out.

scorer.py is the root. optimizations.py lists its shortcuts, and verify.py proves each of them against the stock model.
Support for images, token mixers, experts and sequence parallelism plugs in through extension.py.
"""
