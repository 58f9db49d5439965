"""Conversation to Example: chat templates, merging of prompt and answer, and truncation."""
