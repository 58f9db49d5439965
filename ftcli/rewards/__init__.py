"""The rewards of grpo's samples: the built-in ones, and the processes that run the user's rewards and tools."""
