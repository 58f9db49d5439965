"""A model of what a LoRA pass costs on an H100, traced without one. See docs/results/performance.md."""
