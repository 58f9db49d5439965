from ftcli.cli.common import print_json
from ftcli.recipe.keys import json_schema


def schema() -> None:
    """Print the recipe's JSON Schema, for completion and checks in an editor."""
    print_json(json_schema())
