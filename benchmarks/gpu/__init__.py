"""Proves ftcli on a GPU and times it against Unsloth and TRL. docs/results/gpu-benchmark.md has the method.

cases.py says what is trained, and jobs.py makes a process of each case and tool. scheduler.py runs those side by side.
meter.py times the steps within a job, and report.py makes the tables.
"""
