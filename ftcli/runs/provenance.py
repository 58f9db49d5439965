"""What a run was made from: library versions, and fingerprints of the data and the model."""

import hashlib
import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ftcli.data.cache.splits import Split
from ftcli.data.cache.tokenising import Tokenised
from ftcli.data.stream_reader import contents_digest
from ftcli.disk.fingerprint import code_digest, file_digest
from ftcli.disk.kinds import MANIFEST
from ftcli.disk.manifest import read_manifest
from ftcli.errors import InputError
from ftcli.recipe.machine import needs_bitsandbytes
from ftcli.recipe.schema import Recipe
from ftcli.runs.identity import CODE, fingerprint, model_digests
from ftcli.runs.state import Digests
from ftcli.version import __version__


def versions(recipe: Recipe) -> dict[str, str]:
    """Of ftcli, Python and the libraries that this recipe uses."""
    names = ["torch", "transformers", "tokenizers", "peft"] + ["deepspeed"] * (recipe.engine.type == "deepspeed")
    names += ["bitsandbytes"] * bool(needs_bitsandbytes(recipe))
    libraries = {name: version(name) for name in names}
    return {"ftcli": __version__, "python": platform.python_version(), **libraries}


def fingerprints(recipe: Recipe, origins: dict[str, Tokenised], files: dict[str, Digests]) -> dict[str, Any]:
    """Returns the digests of the streams, the template, the code and the models, by key.

    `files` are those of the local models. A Hub model's digest is its commit.
    """
    streamed = {key: origin.found for key, origin in origins.items() if origin.source.streaming}
    found: dict[str, Any] = {f"the corpus of {key}": contents_digest(corpus) for key, corpus in streamed.items()}
    if isinstance(recipe.preprocessing.chat_template, Path):
        found["preprocessing.chat_template"] = file_digest(recipe.preprocessing.chat_template)
    for key, path in recipe.code_files().items():
        found |= code_digests(key, path)
    found |= {key: spec.revision for key, spec in ({"base_model": recipe.base_model} | recipe.frozen_models()).items()}
    return found | {key: fingerprint(digests) for key, digests in files.items()}


def code_digests(key: str, path: Path) -> dict[str, str]:
    """Returns a run's fingerprints of a file of the user's code. Earlier releases kept only the first."""
    return {f"{CODE}{key}": file_digest(path), f"{CODE}{key}, with its imports": code_digest(path)}


def local_model_files(recipe: Recipe) -> dict[str, Digests]:
    """Also checks the weights of any that ftcli wrote."""
    folders = {key: Path(name) for key, name in recipe.models().items() if os.path.isabs(name)}
    for key, folder in folders.items():
        if (manifest := read_manifest(folder)) and (fault := manifest.fault(lambda n: n.endswith(".safetensors"))):
            fix = f"Restore it. If the change is meant, delete {folder / MANIFEST}."
            raise InputError(f"{key}: in {folder}, {fault}.\n  {fix}")
    return {key: model_digests(folder) for key, folder in folders.items()}


def token_digest(splits: Iterable[Split]) -> str:
    """The prefix names the method, so that digests made in different ways are never compared."""
    return "rows:" + hashlib.sha256(b"".join(split.digest() for split in splits)).hexdigest()
