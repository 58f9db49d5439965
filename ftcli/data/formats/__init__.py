"""Record to conversation: messages, ShareGPT, Alpaca, preference pairs and column templates."""
