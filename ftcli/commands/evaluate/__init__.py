"""`ftcli evaluate`: a run's base and tuned model, or two runs, on the same rows, with confidence intervals."""
