"""What a run was made from: library versions, and fingerprints of the data and the model."""

import hashlib
import os
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ftcli.data.sources.files import file_digest
from ftcli.data.splits import Split
from ftcli.data.tokenising import Tokenised
from ftcli.recipe.machine import needs_bitsandbytes
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.rewards import Python
from ftcli.recipe.sampling import Grpo
from ftcli.recipe.schema import Recipe
from ftcli.run.identity import CODE
from ftcli.version import __version__

_MODEL_FILES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def versions(recipe: Recipe) -> dict[str, str]:
    names = ["torch", "transformers", "tokenizers", "peft"] + ["deepspeed"] * (recipe.engine.type == "deepspeed")
    names += ["bitsandbytes"] * bool(needs_bitsandbytes(recipe))
    libraries = {name: version(name) for name in names}
    return {"ftcli": __version__, "python": platform.python_version(), **libraries}


def fingerprints(recipe: Recipe, origins: dict[str, Tokenised]) -> dict[str, Any]:
    found: dict[str, Any] = {key: origin.fingerprint for key, origin in origins.items()}
    if isinstance(recipe.preprocessing.chat_template, Path):
        found["preprocessing.chat_template"] = file_digest(recipe.preprocessing.chat_template)
    found |= {key: model_fingerprint(spec.name, spec.revision) for key, spec in recipe.consulted().items()}
    found |= {key: file_digest(path) for key, path in reward_files(recipe).items()}
    if isinstance(recipe.adapter, ContinuedLora):
        found["adapter.path"] = model_fingerprint(str(recipe.adapter.path))
    return found | {"base_model": model_fingerprint(recipe.base_model.name, recipe.base_model.revision)}


def reward_files(recipe: Recipe) -> dict[str, Path]:
    rewards = enumerate(recipe.trainer.rewards if isinstance(recipe.trainer, Grpo) else ())
    return {f"{CODE}{i}": Path(one.function.rpartition(":")[0]) for i, one in rewards if isinstance(one, Python)}


def token_digest(splits: Iterable[Split]) -> str:
    """The prefix names the method, so that digests made in different ways are never compared."""
    return "rows:" + hashlib.sha256(b"".join(split.digest() for split in splits)).hexdigest()


def model_fingerprint(name: str, revision: str | None = None) -> str | None:
    """A Hub model's commit, or a hash of a folder's weights, configuration and tokenizer."""
    if not os.path.isabs(name):
        return revision
    files = sorted(path for path in Path(name).iterdir() if path.suffix in _MODEL_FILES and path.is_file())
    return hashlib.sha256("".join(path.name + file_digest(path) for path in files).encode()).hexdigest()
