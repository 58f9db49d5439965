"""What a run will need of each device, worked out from configs alone."""
