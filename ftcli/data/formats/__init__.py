"""Parses records as conversations: messages, ShareGPT, Alpaca, preference pairs and column templates."""
