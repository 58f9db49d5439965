"""Opening a trained run's model, for the commands that use one."""
