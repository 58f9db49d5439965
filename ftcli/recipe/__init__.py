"""Defines the recipe's schema, reads recipes, and explains their mistakes. It never imports torch."""
