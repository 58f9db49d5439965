"""A source in a recipe to its files, and each kind of file to records."""
