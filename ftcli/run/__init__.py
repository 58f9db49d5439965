"""The one training loop, evaluation, and the run folder."""
