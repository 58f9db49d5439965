"""Writes rows that a Python program holds to files, so that they are read as any others are.

A file's folder is named after its contents. So the same rows are the same file again, and a run on them resumes.
"""

import base64
import hashlib
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftcli.data.formats.columns import BYTES_FROM_PYTHON
from ftcli.disk.cache import entry
from ftcli.disk.staging import write_file
from ftcli.errors import InputError, RunError
from ftcli.recipe.data import Source


def are_rows(value: Any) -> bool:
    """Returns whether a value holds rows: a DataFrame, a Dataset, or a list of mappings that are not sources."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(row, Mapping) for row in value) and not all(map(_is_source, value))
    return hasattr(value, "to_parquet") and hasattr(value, "shape")


def _is_source(item: Mapping[str, Any]) -> bool:
    return "path" in item and item.keys() <= Source.model_fields.keys()


def written(rows: Any, name: str, folder: Path | None = None) -> Path:
    """Writes rows to a file under `folder`, or else in the cache, and returns its path.

    The file is called `name`, which is what messages will then call the rows.
    """
    contents, suffix = _serialised(rows, name)
    digest = hashlib.sha256(contents).hexdigest()
    parent = folder / digest[:12] if folder else entry("rows", digest)
    path = parent / f"{name}{suffix}"
    try:
        if not (path.is_file() and path.read_bytes() == contents):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, contents)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.\n  Free some space there.") from error
    return path


def with_files(value: Any, key: str, folder: Path | None) -> Any:
    """Returns a part of a recipe in which any rows in memory are replaced by the path of a file with them.

    `key` is the part's dotted key in the recipe. The files go under `folder`, or else in the cache.
    """
    steps = [step for step in key.split(".") if step != "path" and not step.isdecimal()]
    is_source = steps[-1:] in (["train"], ["eval"], ["expert"]) or steps == ["evaluation", "metrics", "data"]
    if is_source and are_rows(value):
        return str(written(value, steps[-1], folder))
    if isinstance(value, Mapping):
        return {name: with_files(inner, f"{key}.{name}".lstrip("."), folder) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_files(item, f"{key}.{index}", folder) for index, item in enumerate(value)]
    return value


def _serialised(rows: Any, name: str) -> tuple[bytes, str]:
    """Returns the contents of a file with these rows, and its extension."""
    if hasattr(rows, "features"):  # a Dataset, whose class labels keep their names in Parquet
        buffer = io.BytesIO()
        rows.to_parquet(buffer)
        return buffer.getvalue(), ".parquet"
    if hasattr(rows, "to_parquet"):  # a DataFrame, whose missing values become null
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    try:
        return "".join(json.dumps(dict(row), default=plain) + "\n" for row in rows).encode(), ".jsonl"
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} rows cannot be written as JSON: {error}.\n  Make that value text.") from error


def _image_as_png(image: Any) -> bytes | Path:
    """Encodes a Pillow image as PNG.

    If that fails, it returns the image's path or a stand-in, so that the fault is reported later, with its row.
    """
    from ftcli.data.images.pixels import as_shown, saved

    try:
        return saved(as_shown(image), "PNG")
    except Exception:  # Pillow reads a file only now, and a damaged file can make it raise anything
        filename = getattr(image, "filename", "")
        if filename:
            return Path(os.fsdecode(filename)).absolute()
        return b"unreadable"


def plain(value: Any) -> Any:
    """Converts a value that JSON cannot hold into one that it can, as the `default` of `json.dumps`.

    It takes numpy's values, dates and paths. Bytes and images become data URLs.
    """
    if hasattr(value, "getexif"):  # a Pillow image
        value = _image_as_png(value)
    if isinstance(value, bytes):
        return BYTES_FROM_PYTHON + base64.b64encode(value).decode()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value)
