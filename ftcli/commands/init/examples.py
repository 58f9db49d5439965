"""The shipped recipes. A wheel has them inside the package, and a clone beside it."""

import os
from pathlib import Path

import yaml

from ftcli.commands.init.writing import SCHEMA_LINE, check_free, write_files
from ftcli.errors import InputError, closest


def shipped() -> dict[str, Path]:
    """Each shipped recipe's file, by its name."""
    package = Path(__file__).parents[2]
    folder = package / "examples" if (package / "examples").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*/*.yaml"), key=lambda path: path.stem)}


def copy_example(name: str, path: Path | None, overwrite: bool) -> Path:
    """Copies a shipped recipe and the files that it names, and returns where the recipe is."""
    if not (original := shipped().get(name)):
        near = closest(name, shipped())
        fix = f"Did you mean {near}? " * bool(near) + f"They are {', '.join(shipped())}."
        raise InputError(f"--example: there is none named {name}.\n  {fix}")
    check_free(path := path or Path(original.name), overwrite)
    text = original.read_text(encoding="utf-8").partition("\n")[2]
    contents = {}
    data = yaml.safe_load(text)["data"]["train"]
    if isinstance(data, str) and (file := original.parent / data).is_file():
        text = text.replace(f"train: {data}", f"train: {file.name}")
        copy = path.with_name(file.name)
        if not os.path.lexists(copy):
            contents[copy] = file.read_bytes()
        elif not copy.is_file() or copy.read_bytes() != file.read_bytes():  # --overwrite is for the recipe alone
            raise InputError(f"{copy} exists.\n  Move it away, or choose another folder with --output.")
    write_files(contents | {path: f"{SCHEMA_LINE}\n{text}".encode()}, path.parent)
    return path
