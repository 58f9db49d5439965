"""Forward passes for LoRA layers, RMS norms and gated MLPs that make and keep fewer tensors than the stock ones."""
