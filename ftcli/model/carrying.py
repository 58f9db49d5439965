"""Finds a base checkpoint's files, and carries over to a saved model what was not loaded from them."""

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
    """Returns the local path of one of a model's files, downloaded if need be, or None if it has no such file."""
    with suppress(OSError):  # there is no network, and the file is not in the cache
        found = cached_file(spec.name, name, revision=spec.revision, _raise_exceptions_for_missing_entries=False)
        if found and os.path.isfile(found):
            return Path(found)
    return None


def base_files(spec: BaseModel, names: Iterable[str]) -> list[Path]:
    """Returns the local paths of the named files that the model has, downloaded if need be."""
    return list(filter(None, (base_file(spec, name) for name in names)))


def copy_files(spec: BaseModel, folder: Path) -> None:
    """Copies those of the base's tokenizer, processor and licence files that `folder` lacks."""
    for file in base_files(spec, (name for name in _FILES if not (folder / name).exists())):
        shutil.copyfile(file, folder / file.name)


def stored_tensors(spec: BaseModel) -> dict[str, tuple[Path, str]]:
    """Returns each stored tensor's file and type, such as BF16, by name. It is empty unless they are safetensors."""
    found: dict[str, tuple[Path, str]] = {}
    for path in _weight_files(spec):
        with safe_open(path, "pt") as file:
            found |= {key: (path, file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return found


def _weight_files(spec: BaseModel) -> list[Path]:
    """Returns the checkpoint's safetensors files. As in transformers, a single file comes before an index."""
    single = base_file(spec, WEIGHTS)
    if single:
        return [single]
    index = base_file(spec, INDEX)
    if not index:
        return []
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return base_files(spec, sorted(names))


def add_tensors(carried: dict[str, Tensor], folder: Path) -> None:
    """Adds to a saved model what loading set aside, such as layers for multi-token prediction."""
    if not carried:
        return
    last = max(folder.glob("model*.safetensors"))
    tensors = load_file(last) | carried
    longer = last.with_suffix(".longer")  # not in place, since `tensors` are mapped from `last`
    save_file(tensors, longer, {"format": "pt"})
    longer.replace(last)
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        index["weight_map"] |= dict.fromkeys(carried, last.name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in carried.values())
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
