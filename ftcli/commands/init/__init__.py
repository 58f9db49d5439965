"""`ftcli init` writes a first recipe: drafted from data, converted from a config, or copied from an example."""
