"""Speed and memory. docs/measurements.md and docs/performance.md have the commands."""
