"""`ftcli generate` and `ftcli chat`: a model's answers, or a reward model's scores."""
