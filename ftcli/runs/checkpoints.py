"""Checkpoints on disk: safetensors and JSON only, so that loading one runs no code from it.

checkpoints/step-120/
  state-1.safetensors ...   format 1: trained weights and optimizer state, whole, whatever the engine
  shard-00001-... ...       format 2: the same, in parts that each rank wrote; see parts.py
  progress.json             the step, the loss scale, the metrics so far, and which run this is
  checksums.json            of the other files
"""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ftcli.data.packing import runs_of
from ftcli.disk import staging
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import checksum, manifest_of
from ftcli.errors import InputError, listing
from ftcli.runs.parts import PART_FILE, starts_in

WHOLE = 1  # the formats
IN_PARTS = 2
SHARD_BYTES = 2 << 30  # bounds the memory that saving needs
_FILE = re.compile(rf"state-\d+\.safetensors|{PART_FILE}|(progress|checksums)\.json")


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


class Progress(BaseModel):
    """progress.json: what resuming needs besides the tensors."""

    format_version: int = WHOLE
    step: int
    loss_scale: tuple[float, int]  # fp16's, and the steps since it changed
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    identity: dict[str, Any]
    stream: dict[str, Any] = {}  # where each streamed source has come to


class Checkpoints:
    """A run's checkpoints/ folder."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.folder = folder
        self.warn = warn

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first. A folder that holds only files of the user's is none."""
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*") if _files(path))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def save(self, progress: Progress, state: Iterable[tuple[str, Tensor]]) -> None:
        """Format 1, which one rank writes."""
        with self.writing(progress.step) as partial:
            for number, shard in enumerate(_shards(state), 1):
                save_file(shard, partial / f"state-{number}.safetensors")
            seal(partial, progress, {path.name: checksum(path) for path in partial.iterdir()})

    def adopt(self, source: Path, step: int) -> None:
        """Copies another run's checkpoint here."""
        with self.writing(step) as partial:
            for name in _files(source):
                shutil.copyfile(source / name, partial / name)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a hidden folder to fill, which then becomes the step's checkpoint at once."""
        with staging.staged(self.path(step)) as partial:
            partial.mkdir(parents=True)
            yield partial
            staging.flush(partial)
            self._remove(step)
            staging.move_in(partial, self.path(step))

    def keep_only(self, steps: Iterable[int | None]) -> None:
        for step in set(self.steps()).difference(steps):
            self._remove(step)
        staging.remove_leftovers(self.folder)

    def _remove(self, step: int) -> None:
        """A damaged file cannot be told from one that was changed on purpose, so it is kept under another name."""
        manifest = manifest_of(path := self.path(step), Kind.CHECKPOINT)
        if not _files(path) or not (foreign := manifest.remove_folder()):
            return
        kept = [manifest.set_aside(name) if name in _files(path) else name for name in foreign]
        manifest.remove_folder()
        self.warn(f"These files in {path} are not as ftcli wrote them, and stay: {listing(kept, 4)}")


def seal(partial: Path, progress: Progress, checksums: dict[str, int]) -> None:
    """Completes a checkpoint whose tensors are written, in files that have these checksums."""
    (partial / "progress.json").write_text(json.dumps(progress.model_dump()), encoding="utf-8")
    checksums = checksums | {"progress.json": checksum(partial / "progress.json")}
    (partial / "checksums.json").write_text(json.dumps(dict(sorted(checksums.items()))), encoding="utf-8")


def _files(checkpoint: Path) -> list[str]:
    """The files there that have a checkpoint's names."""
    names = (path.name for path in checkpoint.glob("*"))
    return [name for name in names if _FILE.fullmatch(name)]


def read_progress(checkpoint: Path) -> Progress:
    """Checks every byte of the checkpoint first."""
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
    if document["format_version"] > IN_PARTS:
        raise InputError(f"{checkpoint} was written by a newer ftcli.\n  Upgrade ftcli.")
    return Progress.model_validate(document)


def fingerprint(checkpoint: Path) -> tuple[list[str], int] | None:
    """What this process sees at the path. It is equal for two that see the same checkpoint."""
    listed = checkpoint / "checksums.json"
    return (sorted(_files(checkpoint)), checksum(listed)) if os.path.isfile(listed) else None


class StoredState:
    """A checkpoint's tensors, in either format. Only the elements that are asked for are read."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self._pieces: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)  # start, stop and file
        for path in (checkpoint / name for name in _files(checkpoint) if name.endswith(".safetensors")):
            with safe_open(path, "pt") as file:
                starts = starts_in(file.metadata())
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    start = starts.get(key, 0)
                    self._pieces[key].append((start, start + math.prod(file.get_slice(key).get_shape()), path))

    def read(self, key: str, span: slice = slice(None)) -> Tensor:
        """A span of the flattened tensor."""
        if key not in self._pieces:
            fix = "Resume with the library versions in run.json, or start again with --overwrite."
            raise InputError(f"{self.checkpoint} has no {key}.\n  {fix}")
        pieces = sorted(self._pieces[key])
        first, last, _ = span.indices(pieces[-1][1])
        found = []
        for start, _, path in [one for one in pieces if one[0] < last and first < one[1]] or pieces[:1]:
            with safe_open(path, "pt") as file:
                found.append(file.get_tensor(key).flatten()[max(first - start, 0) : last - start])
        return found[0] if len(found) == 1 else torch.cat(found)


def _shards(state: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    on_cpu = ((key, tensor.cpu().contiguous()) for key, tensor in state)
    return map(dict, runs_of(on_cpu, lambda item: item[1].nbytes, SHARD_BYTES))
