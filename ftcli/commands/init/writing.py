"""Putting a recipe in the user's folder, with the schema that their editor reads."""

import json
from pathlib import Path

from ftcli.disk.staging import write_file
from ftcli.errors import InputError
from ftcli.recipe.keys import json_schema

_SCHEMA = "ftcli.schema.json"
SCHEMA_LINE = f"# yaml-language-server: $schema={_SCHEMA}"


def check_free(path: Path, overwrite: bool) -> None:
    """Raises unless a recipe may be written at `path`."""
    if path.suffix not in (".yaml", ".yml"):
        raise InputError(f"--output: {path} is not a name for a recipe.\n  End it with .yaml.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists.\n  Choose another name with --output, or pass --overwrite.")


def write_files(contents: dict[Path, bytes], folder: Path) -> None:
    """Writes the files, and the editor's schema if the folder has none."""
    if not (folder / _SCHEMA).exists():
        contents = contents | {folder / _SCHEMA: json.dumps(json_schema(), indent=2).encode() + b"\n"}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, data in contents.items():
            write_file(path.resolve(), data)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.\n  Give another --output.") from error
