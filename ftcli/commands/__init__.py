"""A module or a package for each command. They return results, and print nothing."""
