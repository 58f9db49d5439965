"""What a run was made from: library versions, and fingerprints of the data and the model."""

import hashlib
import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ftcli import __version__
from ftcli.data.example import Example
from ftcli.recipe.schema import BaseModel, Recipe, Source

_MODEL_FILES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def versions(recipe: Recipe) -> dict[str, str]:
    names = ["torch", "transformers", "tokenizers", "peft"] + ["deepspeed"] * (recipe.engine.type == "deepspeed")
    libraries = {name: version(name) for name in names}
    return {"ftcli": __version__, "python": platform.python_version(), **libraries}


def fingerprints(recipe: Recipe) -> dict[str, Any]:
    sources = {"data.train": recipe.data.train, "data.eval": recipe.data.eval}
    found = {key: _sha256(source.path) for key, source in sources.items() if isinstance(source, Source)}
    if isinstance(recipe.preprocessing.chat_template, Path):
        found["preprocessing.chat_template"] = _sha256(recipe.preprocessing.chat_template)
    return found | {"base_model": _model(recipe.base_model)}


def token_digest(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for sequence in (sequence for example in examples for sequence in example.sequences):
        digest.update(sequence.ids.tobytes() + sequence.weights.tobytes())
    return digest.hexdigest()


def _model(spec: BaseModel) -> str | None:
    """A Hub model's commit, or a hash of a folder's weights, configuration and tokenizer."""
    if not os.path.isabs(spec.name):
        return spec.revision
    files = sorted(path for path in Path(spec.name).iterdir() if path.suffix in _MODEL_FILES and path.is_file())
    return hashlib.sha256("".join(path.name + _sha256(path) for path in files).encode()).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
