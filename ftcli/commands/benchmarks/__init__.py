"""Runs the tasks of lm-evaluation-harness on our scorer and generator. `running.py` has the entry point."""
