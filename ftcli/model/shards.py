"""Writing a model's weights as safetensors shards, from parts that arrive one after another."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ftcli.data.packing import runs_of
from ftcli.model.carrying import INDEX, WEIGHTS
from ftcli.model.scratch import Scratch

SHARD_BYTES = 5 * 10**9


def write_shards(
    model: Any, parts: Iterable[dict[str, Tensor]], folder: Path, shard_bytes: int, scratch: Scratch
) -> None:
    """A part is a block's weights, or all the others, as the state dict names them. Each has storage of its own."""
    tensors = (item for part in parts for item in _as_stored(model, part, scratch))
    shards: dict[Path, list[str]] = {}
    total = 0
    for shard in map(dict, runs_of(tensors, lambda item: item[1].nbytes, shard_bytes)):
        path = folder / f"shard-{len(shards)}"  # its name needs their number
        save_file(shard, path, {"format": "pt"})
        shards[path] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())

    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS
        path.rename(folder / name)
        weight_map |= dict.fromkeys(names, name)
    if len(shards) > 1:
        index = {"metadata": {"total_parameters": model.num_parameters(), "total_size": total}}
        text = json.dumps(index | {"weight_map": weight_map}, indent=2, sort_keys=True)
        (folder / INDEX).write_text(text + "\n", encoding="utf-8")


def _as_stored(model: Any, part: dict[str, Tensor], scratch: Scratch) -> Iterator[tuple[str, Tensor]]:
    """With the names and shapes of the checkpoint that the model came from, which are those that servers read."""
    given = set(part.values())
    for name, tensor in revert_weight_conversion(model, part).items():
        yield name, tensor if tensor in given else scratch.copy(tensor)
