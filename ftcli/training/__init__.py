"""The training loop and its step, which every trainer shares."""
