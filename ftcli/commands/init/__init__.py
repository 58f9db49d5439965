"""A first recipe: drafted from a data file, or copied from those that are shipped."""
