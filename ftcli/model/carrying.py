"""What a base checkpoint holds beyond the model that was loaded from it, carried over to a saved model."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.utils.hub import cached_file

from ftcli.recipe.models import BaseModel

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_FILES = [
    *("tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "merges.txt"),  # llama.cpp, and slow tokenizers
    *PROCESSOR_FILES,
    *("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE"),
]


def base_file(spec: BaseModel, name: str) -> Path | None:
    """One of a model's files, fetched if need be. None if it has none."""
    with suppress(OSError):  # nor is it in the cache, with no network
        found = cached_file(spec.name, name, revision=spec.revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found and os.path.isfile(found) else None
    return None


def base_files(spec: BaseModel, names: Iterable[str]) -> list[Path]:
    """Returns the paths of those of the named files that the model has."""
    return list(filter(None, (base_file(spec, name) for name in names)))


def copy_files(spec: BaseModel, folder: Path) -> None:
    """Copies those of the base's tokenizer, processor and licence files that `folder` lacks."""
    for file in base_files(spec, (name for name in _FILES if not (folder / name).exists())):
        shutil.copyfile(file, folder / file.name)


def stored_tensors(spec: BaseModel) -> dict[str, tuple[Path, str]]:
    """Each tensor's file and type, such as BF16. Nothing if the checkpoint is not in safetensors."""
    index = None if base_file(spec, WEIGHTS) else base_file(spec, INDEX)
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [WEIGHTS]
    found: dict[str, tuple[Path, str]] = {}
    for path in base_files(spec, names):
        with safe_open(path, "pt") as file:
            found |= {key: (path, file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return found


def add_tensors(carried: dict[str, Tensor], folder: Path) -> None:
    """Adds to a saved model what loading set aside, such as layers for multi-token prediction."""
    if not carried:
        return
    last = max(folder.glob("model*.safetensors"))
    tensors = load_file(last) | carried
    save_file(tensors, longer := last.with_suffix(".longer"), {"format": "pt"})
    longer.replace(last)
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        index["weight_map"] |= dict.fromkeys(carried, last.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in carried.values())
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
