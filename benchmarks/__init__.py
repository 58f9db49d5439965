"""Speed and memory. docs/results/measurements.md and docs/results/performance.md have the commands."""
