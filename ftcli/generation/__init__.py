"""This package draws samples from a model, in the training processes or through a vLLM server.

Start with types.py, which has the `TextGenerator` interface. local.py and vllm.py implement it, and rollout.py turns
rows of data into its episodes.
"""
