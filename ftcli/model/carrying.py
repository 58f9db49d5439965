"""What a base checkpoint holds beyond the model that was loaded from it, carried over to a saved model."""

import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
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


def copy_files(spec: BaseModel, folder: Path) -> None:
    """Copies those of the base's tokenizer, processor and licence files that `folder` lacks."""
    for name in (name for name in _FILES if not (folder / name).exists()):
        if found := base_file(spec, name):
            shutil.copyfile(found, folder / name)


def stored_tensors(spec: BaseModel) -> dict[str, tuple[Path, str]]:
    """Each tensor's file and type, such as BF16. Nothing if the checkpoint is not in safetensors."""
    index = None if base_file(spec, WEIGHTS) else base_file(spec, INDEX)
    names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [WEIGHTS]
    found: dict[str, tuple[Path, str]] = {}
    for path in filter(None, (base_file(spec, name) for name in names)):
        with safe_open(path, "pt") as file:
            found |= {key: (path, file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118 (not a dict)
    return found


def copy_unloaded_weights(spec: BaseModel, model: Any, folder: Path) -> None:
    """Such as layers for multi-token prediction, which transformers skips and a server may use."""
    stored = stored_tensors(spec)
    if not (names := _unloaded(stored, stored_tensors(BaseModel(name=str(folder.absolute()))), model)):
        return
    last = max(folder.glob("model*.safetensors"))
    tensors = load_file(last)
    for name in names:
        with safe_open(stored[name][0], "pt") as file:
            tensors[name] = file.get_tensor(name)
    save_file(tensors, longer := last.with_suffix(".longer"), {"format": "pt"})
    longer.replace(last)
    if (folder / INDEX).exists():
        index = json.loads((folder / INDEX).read_bytes())
        index["weight_map"] |= dict.fromkeys(names, last.name)
        index["metadata"]["total_size"] += sum(tensors[name].nbytes for name in names)
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _unloaded(stored: Collection[str], saved: Collection[str], model: Any) -> list[str]:
    """The stored tensors that have no counterpart among those that were saved."""

    def plain(name: str) -> str:
        return name.removeprefix(f"{model.base_model_prefix}.")

    def is_head(name: str) -> bool:
        return name.endswith("lm_head.weight") and "mtp" not in name  # which is not saved if it is tied

    ours = set(map(plain, saved))
    theirs = set(map(plain, stored))
    accounted_for = ours | set(map(plain, model.state_dict()))
    left = [name for name in stored if plain(name) not in accounted_for and not is_head(name)]
    left = [name for name in left if ".weight." not in name and not name.endswith((".SCB", "_format"))]  # bitsandbytes'
    if all(name in theirs or is_head(name) for name in ours):
        return left
    return [name for name in left if "mtp" in name]  # the two name their tensors differently
