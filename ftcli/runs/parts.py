"""Format 2 of a checkpoint's tensors: each rank writes its own part of each, through torch.distributed.checkpoint.

A part is a run of a flattened tensor's elements, which is what every engine holds. The files are safetensors, and
each one's metadata says where its parts start.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ftcli.data.packing import runs_of

PART_FILE = r"shard-\d+-model-\d+-of-\d+\.safetensors"  # torch names them, with the rank first
# A file is made in memory, so a rank has many small ones.
_FILES_OF_A_RANK = 32
_SMALLEST_FILE = 1 << 25


class Part(NamedTuple):
    """The elements of a flattened tensor that one rank saves."""

    values: Tensor
    start: int
    total: int  # the elements of the whole tensor


def write_parts(parts: Mapping[str, Part], folder: Path, group: Any) -> None:
    """Every rank of the gloo `group` calls it. It raises unless their parts make up each tensor exactly."""
    from torch.distributed.checkpoint.api import CheckpointException  # slow to import, and not in every build
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
    from torch.distributed.checkpoint.state_dict_saver import save

    def item(key: str, part: Part) -> WriteItem:
        chunk = ChunkStorageMetadata(torch.Size([part.start]), part.values.shape)
        data = TensorWriteData(chunk, TensorProperties(part.values.dtype), torch.Size([part.total]))
        return WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    class Planner(DefaultSavePlanner):
        def create_local_plan(self) -> SavePlan:
            return SavePlan([item(key, part) for key, part in parts.items() if len(part.values)])

        def resolve_data(self, write_item: WriteItem) -> Tensor:
            return parts[write_item.index.fqn].values

    writer = HuggingFaceStorageWriter(str(folder), _file_numbers(parts, group.size()), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # the parts are on the CPU already, so it need not wait for a GPU
    try:
        save({}, storage_writer=writer, planner=Planner(flatten_state_dict=False), process_group=group)
    except CheckpointException as error:  # every rank gets each one's failure
        raise next(iter(error.failures.values()))[0] from None


def _file_numbers(parts: Mapping[str, Part], ranks: int) -> dict[str, int]:
    """It goes by the whole tensors' sizes, since every rank must come to the same numbers."""
    sizes = {key: part.total * part.values.itemsize // ranks for key, part in parts.items()}
    most = max(_SMALLEST_FILE, sum(sizes.values()) // _FILES_OF_A_RANK)
    return {key: number for number, keys in enumerate(runs_of(sizes, sizes.__getitem__, most), 1) for key in keys}


def files_of_rank(folder: Path, rank: int) -> list[Path]:
    """Those that `write_parts` wrote on this rank."""
    return sorted(folder.glob(f"shard-{rank + 1:05}-*"))


def starts_in(metadata: Mapping[str, str] | None) -> dict[str, int]:
    """Where each of a file's parts starts, from its metadata. A file of format 1 has none: its tensors are whole."""
    described = json.loads((metadata or {}).get("DCP_SHARDING_INFO", "{}"))
    return {key: facts["saved_offsets"][0] for key, facts in described.items()}
