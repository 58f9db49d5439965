"""Turns a conversation into an Example: it applies the chat template, joins prompt and answer, and truncates."""
