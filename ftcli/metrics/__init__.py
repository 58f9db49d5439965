"""Scores a model's answers as their task is scored, in `ftcli evaluate` and during training."""
