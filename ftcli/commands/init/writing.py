"""Puts a drafted or a shipped recipe in the user's folder, with the schema that their editor reads."""

import json
import os
import re
from pathlib import Path

from ftcli.disk.staging import write_file
from ftcli.errors import InputError, closest
from ftcli.recipe.keys import json_schema

_SCHEMA = "ftcli.schema.json"


def check_free(path: Path, overwrite: bool) -> None:
    """Raises unless a recipe may be written at `path`."""
    if path.suffix not in (".yaml", ".yml"):
        raise InputError(f"--output: {path} is not a name for a recipe.\n  End it with .yaml.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists.\n  Choose another name with --output, or pass --overwrite.")


def write_recipe(path: Path, text: str, other_files: dict[Path, bytes]) -> None:
    """Writes a recipe and the files that go with it, and the editor's schema if the folder has none."""
    folder = path.parent
    contents = other_files | {path: f"# yaml-language-server: $schema={_SCHEMA}\n{text}".encode()}
    if not (folder / _SCHEMA).exists():
        contents[folder / _SCHEMA] = json.dumps(json_schema(), indent=2).encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, data in contents.items():
            write_file(file.resolve(), data)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.\n  Give another --output.") from error


def shipped() -> dict[str, Path]:
    """Returns the file of each example recipe that comes with ftcli, by its name."""
    package = Path(__file__).parents[2]
    folder = package / "examples"
    if not folder.is_dir():  # only a wheel has it; this is a checkout
        folder = package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*/*.yaml"), key=lambda path: path.stem)}


def copy_example(name: str, path: Path | None, overwrite: bool) -> Path:
    """Copies a shipped recipe and the files that it names, and returns where the recipe is."""
    examples = shipped()
    if name not in examples:
        fix = f"They are {', '.join(examples)}."
        near = closest(name, examples)
        if near:
            fix = f"Did you mean {near}? {fix}"
        raise InputError(f"--example: there is none named {name}.\n  {fix}")
    original = examples[name]
    path = path or Path(original.name)
    check_free(path, overwrite)
    text = original.read_text(encoding="utf-8").partition("\n")[2]  # without its line that names the schema
    contents = {}
    for mentioned in dict.fromkeys(re.findall(r"[\w./-]+\.(?:csv|jsonl?|py)\b", text)):
        file = original.parent / mentioned
        if not file.is_file():
            continue
        text = text.replace(mentioned, file.name)
        copy = path.with_name(file.name)
        if not os.path.lexists(copy):
            contents[copy] = file.read_bytes()
        elif not copy.is_file() or copy.read_bytes() != file.read_bytes():  # --overwrite is for the recipe alone
            raise InputError(f"{copy} exists.\n  Move it away, or choose another folder with --output.")
    write_recipe(path, text, contents)
    return path
