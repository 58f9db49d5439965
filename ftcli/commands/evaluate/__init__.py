"""`ftcli evaluate`: the base and the tuned model on the same rows, with confidence intervals."""
