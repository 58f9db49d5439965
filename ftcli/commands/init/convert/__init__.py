"""`ftcli init --from`: a recipe from another tool's config, with an account of each of its keys."""
