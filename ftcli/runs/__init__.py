"""This package reads and writes the run folder: its state, checkpoints, metrics, model card and trackers."""
