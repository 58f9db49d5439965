"""Records what a run was made from: library versions, and fingerprints of the data and the model."""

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
    """Returns the versions of ftcli, Python and the libraries that this recipe uses."""
    names = ["torch", "transformers", "tokenizers", "peft"]
    if recipe.engine.type == "deepspeed":
        names.append("deepspeed")
    if needs_bitsandbytes(recipe):
        names.append("bitsandbytes")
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
    found |= {key: spec.revision for key, spec in recipe.model_specs().items()}
    return found | {key: fingerprint(digests) for key, digests in files.items()}


def code_digests(key: str, path: Path) -> dict[str, str]:
    """Returns the two fingerprints of a file of the user's code: of the file alone, and with what it imports.

    A stored run may lack the second, so compare only those that it has.
    """
    return {f"{CODE}{key}": file_digest(path), f"{CODE}{key}, with its imports": code_digest(path)}


def local_model_files(recipe: Recipe) -> dict[str, Digests]:
    """Returns the digests of each local model's files, by key. Raises if weights that ftcli wrote have changed."""
    folders = {key: Path(name) for key, name in recipe.models().items() if os.path.isabs(name)}
    for key, folder in folders.items():
        manifest = read_manifest(folder)
        fault = manifest and manifest.fault(lambda name: name.endswith(".safetensors"))
        if fault:
            fix = f"Restore it. If the change is meant, delete {folder / MANIFEST}."
            raise InputError(f"{key}: in {folder}, {fault}.\n  {fix}")
    return {key: model_digests(folder) for key, folder in folders.items()}


def token_digest(splits: Iterable[Split]) -> str:
    """Returns a digest of the splits' tokenised rows.

    Its prefix names the method, so that digests that were made in different ways are never compared.
    """
    return "rows:" + hashlib.sha256(b"".join(split.digest() for split in splits)).hexdigest()
