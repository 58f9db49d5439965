"""Writes and reads checkpoints. They hold only safetensors and JSON, so loading a checkpoint runs no code from it.

checkpoints/step-120/
  state-1.safetensors ...   format 1: trained weights and optimizer state, whole, whatever the engine
  shard-00001-... ...       format 2: the same, flattened, in shards that each rank wrote
  progress.json             the step, the loss scale, the metrics so far, and which run this is
  checksums.json            of the other files
"""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ftcli.data.packing import runs_of
from ftcli.disk import migrate, staging
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import checksum, manifest_of
from ftcli.errors import InputError, listing

WHOLE_FORMAT = 1
SHARDED_FORMAT = 2
FILE_BYTES = 2 << 30  # bounds the memory that gathering whole tensors needs
_FILE = re.compile(r"(state-\d+|shard-\d+-model-\d+-of-\d+)\.safetensors|(progress|checksums)\.json")
_STARTS = "DCP_SHARDING_INFO"  # the metadata that says where a file's shards start, as torch.distributed names it


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


class Shard(NamedTuple):
    """The consecutive elements of a tensor that one rank saves. They are flat, unless they are the whole tensor."""

    values: Tensor
    start: int
    total: int  # the number of elements in the whole tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        return cls(tensor, 0, tensor.numel())

    @property
    def elements(self) -> slice:
        """Returns the slice of the flattened tensor that this shard holds."""
        return slice(self.start, self.start + self.values.numel())


class Progress(BaseModel):
    """The contents of progress.json: what resuming needs besides the tensors."""

    format_version: int = WHOLE_FORMAT
    step: int
    loss_scale: tuple[float, int]  # fp16's, and the steps since it changed
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    identity: dict[str, Any]
    stream: dict[str, Any] = {}  # where each streamed source has come to
    suspect_rows: dict[str, Any] = {}  # the highest losses so far
    learning_rate: float | None = None  # the peak, which the recipe does not give if it says auto


class Checkpoints:
    """A run's checkpoints/ folder, in which each checkpoint is either complete or invisible."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.folder = folder
        self.warn = warn

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def holds(self, path: Path) -> bool:
        """Returns whether `path` lies directly in this folder, as one of this run's checkpoints does."""
        return path.resolve().parent == self.folder.resolve()

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, newest first. A folder of the user's files does not count."""
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*") if _files(path))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def adopt(self, source: Path, step: int) -> None:
        """Copies another run's checkpoint into this run, as that of `step`."""
        with self.writing(step) as partial:
            for name in _files(source):
                shutil.copyfile(source / name, partial / name)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a hidden folder to fill, which then becomes the step's checkpoint at once."""
        self.remove(step)
        with staging.staged(self.path(step)) as partial:
            partial.mkdir(parents=True)
            yield partial
            staging.flush(partial)
            staging.move_in(partial, self.path(step))

    def keep_only(self, steps: Iterable[int | None]) -> None:
        """Deletes the checkpoints of all other steps, and whatever killed writes have left."""
        for step in set(self.steps()).difference(steps):
            self.remove(step)
        staging.remove_leftovers(self.folder)

    def remove(self, step: int) -> None:
        """Deletes a checkpoint, but for any file that is not as ftcli wrote it.

        A damaged file cannot be told from a file that was changed on purpose, so it is kept under another name.
        """
        path = self.path(step)
        manifest = manifest_of(path, Kind.CHECKPOINT)
        if not _files(path):
            return
        foreign = manifest.remove_folder()
        if not foreign:
            return
        kept = [manifest.set_aside(name) if name in _files(path) else name for name in foreign]
        manifest.remove_folder()
        self.warn(
            f"These files in {path} were not written by ftcli or have changed since, so they are kept: "
            f"{listing(kept, 4)}"
        )


def save_shards(shards: Iterable[tuple[str, Shard]], folder: Path, rank: int | None = None) -> list[Path]:
    """Writes named shards to safetensors files in `folder`, and returns the files.

    `rank` is None if this process writes the whole checkpoint. Shards are taken from the iterable a file at a time.
    """
    on_cpu = ((key, shard.values.cpu().contiguous(), shard.start) for key, shard in shards)
    prefix = "state" if rank is None else f"shard-{rank + 1:05}-model"
    paths = []
    for number, contents in enumerate(runs_of(on_cpu, lambda item: item[1].nbytes, FILE_BYTES), 1):
        path = folder / f"{prefix}-{number}.safetensors"
        starts = {key: {"saved_offsets": [start]} for key, _, start in contents}
        save_file({key: values for key, values, _ in contents}, path, {_STARTS: json.dumps(starts)})
        paths.append(path)
    if rank is None:
        return paths
    # A rank's files are named with their count, which is known only now.
    return [
        path.rename(folder / f"{prefix}-{number:05}-of-{len(paths):05}.safetensors")
        for number, path in enumerate(paths, 1)
    ]


def require_complete(slices_by_rank: Sequence[Mapping[str, slice]], totals: Mapping[str, int]) -> None:
    """Raises unless the ranks' slices make up each tensor exactly. `totals` has each tensor's number of elements."""
    for key, total in totals.items():
        bounds = sorted((slices[key].start, slices[key].stop) for slices in slices_by_rank)
        starts, stops = zip(*bounds, strict=True)
        # Each slice must start where the slice before it stops.
        if (*starts, total) != (0, *stops):
            raise ValueError(f"The ranks' shards of {key} overlap or leave a gap: {bounds}")


def checksums_of(paths: Iterable[Path]) -> dict[str, int]:
    """Returns the checksum of each file, by its name."""
    return {path.name: checksum(path) for path in paths}


def seal(partial: Path, progress: Progress, checksums: dict[str, int]) -> None:
    """Completes a checkpoint by writing progress.json and checksums.json. `checksums` are of the tensors' files."""
    (partial / "progress.json").write_text(json.dumps(progress.model_dump()), encoding="utf-8")
    checksums = checksums | {"progress.json": checksum(partial / "progress.json")}
    (partial / "checksums.json").write_text(json.dumps(dict(sorted(checksums.items()))), encoding="utf-8")


def _files(checkpoint: Path) -> list[str]:
    """Returns the names in a folder that a checkpoint's files can have."""
    names = (path.name for path in checkpoint.glob("*"))
    return [name for name in names if _FILE.fullmatch(name)]


def read_progress(checkpoint: Path) -> Progress:
    """Checks every byte of a checkpoint, and returns its progress.json. Raises DamagedError if anything differs."""
    try:
        checksums = json.loads((checkpoint / "checksums.json").read_bytes())
        present = {*_files(checkpoint), "progress.json"} - {"checksums.json"}
        if not isinstance(checksums, dict) or checksums.keys() != present:
            raise DamagedError("its files are not those that were written")
        for name, written in checksums.items():
            if checksum(checkpoint / name) != written:
                raise DamagedError(f"{name} has changed since it was written")
        document = json.loads((checkpoint / "progress.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedError(f"{Path(error.filename).name} is missing") from error
    except ValueError as error:
        raise DamagedError("its checksums cannot be read") from error
    migrate.require_readable(checkpoint, document["format_version"], SHARDED_FORMAT)
    return Progress.model_validate(document)


def fingerprint(checkpoint: Path) -> tuple[list[str], int] | None:
    """Returns a value that is equal in two processes that see the same checkpoint, or None if there is none here."""
    listed = checkpoint / "checksums.json"
    if not os.path.isfile(listed):
        return None
    return sorted(_files(checkpoint)), checksum(listed)


class _StoredShard(NamedTuple):
    start: int
    stop: int
    path: Path


class CheckpointReader:
    """Reads a checkpoint's tensors, however many ranks wrote them. Only the elements that are asked for are read."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self._shards: dict[str, list[_StoredShard]] = defaultdict(list)
        paths = [checkpoint / name for name in _files(checkpoint) if name.endswith(".safetensors")]
        for path in paths:
            with safe_open(path, "pt") as file:
                starts = json.loads((file.metadata() or {}).get(_STARTS, "{}"))
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    start = starts[key]["saved_offsets"][0] if starts else 0  # a file need not list whole tensors
                    stop = start + math.prod(file.get_slice(key).get_shape())
                    self._shards[key].append(_StoredShard(start, stop, path))

    def read(self, key: str, elements: slice = slice(None)) -> Tensor:
        """Returns a slice of a flattened tensor. A key has the form of weight/lm_head.bias or exp_avg/lm_head.bias."""
        if key not in self._shards:
            fix = "Resume with the library versions in run.json, or start again with --overwrite."
            raise InputError(f"{self.checkpoint} has no {key}.\n  {fix}")
        shards = sorted(self._shards[key])
        start, stop, _ = elements.indices(shards[-1].stop)
        overlapping = [shard for shard in shards if shard.start < stop and start < shard.stop]
        pieces: list[Tensor] = []
        for shard in overlapping or shards[:1]:  # an empty slice still needs the dtype
            with safe_open(shard.path, "pt") as file:
                values = file.get_tensor(key).flatten()
                pieces.append(values[max(start - shard.start, 0) : stop - shard.start])
        if len(pieces) == 1:
            return pieces[0]  # not a copy, so it can stay mapped from the file
        return torch.cat(pieces)
