"""Finds the files of a recipe's source, and reads each kind of file as records."""
