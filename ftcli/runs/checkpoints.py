"""Checkpoints on disk: safetensors and JSON only, so that loading one runs no code from it.

checkpoints/step-120/
  state-1.safetensors ...   trained weights and optimizer state, whole, whatever the engine
  progress.json             the step, the loss scale, the metrics so far, and which run this is
  checksums.json            of the other files
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ftcli.data.packing import runs_of
from ftcli.disk import staging
from ftcli.disk.manifest import checksum, manifest_of
from ftcli.disk.recognising import Kind
from ftcli.errors import InputError, listing

FORMAT_VERSION = 1
SHARD_BYTES = 2 << 30  # bounds the memory that saving needs


class DamagedError(Exception):
    """A checkpoint is not as it was written."""


class Progress(BaseModel):
    """progress.json: what resuming needs besides the tensors."""

    format_version: int = FORMAT_VERSION
    step: int
    loss_scale: tuple[float, int]  # fp16's, and the steps since it changed
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    identity: dict[str, Any]


class Checkpoints:
    """A run's checkpoints/ folder."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.folder = folder
        self.warn = warn

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first. A folder that holds only files of the user's is none."""
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*") if _parts(path))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def save(self, progress: Progress, state: Iterable[tuple[str, Tensor]]) -> None:
        with self._writing(progress.step) as partial:
            for number, shard in enumerate(_shards(state), 1):
                save_file(shard, partial / f"state-{number}.safetensors")
            (partial / "progress.json").write_text(json.dumps(progress.model_dump()), encoding="utf-8")
            checksums = {path.name: checksum(path) for path in sorted(partial.iterdir())}
            (partial / "checksums.json").write_text(json.dumps(checksums), encoding="utf-8")

    def adopt(self, source: Path, step: int) -> None:
        """Copies another run's checkpoint here."""
        with self._writing(step) as partial:
            for name in _parts(source):
                shutil.copyfile(source / name, partial / name)

    @contextmanager
    def _writing(self, step: int) -> Iterator[Path]:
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
        if not _parts(path) or not (foreign := manifest.remove_folder()):
            return
        kept = [manifest.set_aside(name) if name in _parts(path) else name for name in foreign]
        manifest.remove_folder()
        self.warn(f"These files in {path} are not as ftcli wrote them, and stay: {listing(kept, 4)}")


def _parts(checkpoint: Path) -> list[str]:
    """The files there that have a checkpoint's names."""
    names = (path.name for path in checkpoint.glob("*"))
    return [name for name in names if re.fullmatch(r"state-\d+\.safetensors|(progress|checksums)\.json", name)]


def read_progress(checkpoint: Path) -> Progress:
    """Checks every byte of the checkpoint first."""
    try:
        checksums = json.loads((checkpoint / "checksums.json").read_bytes())
        present = {*_parts(checkpoint), "progress.json"} - {"checksums.json"}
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
    if document["format_version"] > FORMAT_VERSION:
        raise InputError(f"{checkpoint} was written by a newer ftcli.\n  Upgrade ftcli.")
    return Progress.model_validate(document)


@contextmanager
def open_state(checkpoint: Path) -> Iterator[Callable[[str], Tensor]]:
    """Yields a function that loads one of a checkpoint's tensors by name."""
    with ExitStack() as stack:
        paths = [checkpoint / name for name in _parts(checkpoint) if name.startswith("state")]
        shards = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        holders = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118 (not a dict)

        def load(key: str) -> Tensor:
            if key not in holders:
                fix = "Resume with the library versions in run.json, or start again with --overwrite."
                raise InputError(f"{checkpoint} has no {key}.\n  {fix}")
            tensor: Tensor = holders[key].get_tensor(key)
            return tensor

        yield load


def _shards(state: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    on_cpu = ((key, tensor.cpu().contiguous()) for key, tensor in state)
    return map(dict, runs_of(on_cpu, lambda item: item[1].nbytes, SHARD_BYTES))
