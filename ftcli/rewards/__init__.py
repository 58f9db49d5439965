"""The rewards of grpo's samples: the built-in ones, and the process that runs them and the user's."""
