"""`ftcli generate` and `ftcli chat` give a model's answers, or a reward model's scores."""
