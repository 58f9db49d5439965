"""The run folder: its state, checkpoints, metrics, model card and trackers."""
