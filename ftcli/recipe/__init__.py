"""The recipe: its schema, how it is read, and what is said when it is wrong. Never imports torch."""
