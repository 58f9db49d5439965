"""The forward pass: a micro-batch in, and a score for each trained token out.

`scorer.py` is the root. Tree attention, the fused layers and the chunked head are its shortcuts, and `self_check.py`
proves each against the stock model.
"""
