"""Checkpoints on disk: safetensors and JSON only, so that loading one runs no code from it.

checkpoints/step-120/
  state-1.safetensors ...   trained weights and optimizer state, whole, whatever the engine
  progress.json             the step, the loss scale, the metrics so far, and which run this is
  checksums.json            of the other files
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ftcli.data.packing import runs_of
from ftcli.errors import InputError
from ftcli.run import files

FORMAT_VERSION = 1
SHARD_BYTES = 2 << 30  # bounds the memory that saving needs


class DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Progress:
    step: int
    loss_scale: tuple[float, int]
    history: list[dict[str, Any]]
    identity: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def save(self, progress: Progress, state: Iterable[tuple[str, Tensor]]) -> None:
        with files.replacing(self.path(progress.step)) as partial:
            partial.mkdir(parents=True)
            for number, shard in enumerate(_shards(state), 1):
                save_file(shard, partial / f"state-{number}.safetensors")
            document = {"format_version": FORMAT_VERSION, **asdict(progress)}
            (partial / "progress.json").write_text(json.dumps(document), encoding="utf-8")
            checksums = {path.name: _checksum(path) for path in sorted(partial.iterdir())}
            (partial / "checksums.json").write_text(json.dumps(checksums), encoding="utf-8")

    def adopt(self, source: Path, step: int) -> None:
        """Copies another run's checkpoint here."""
        with files.replacing(self.path(step)) as partial:
            shutil.copytree(source, partial)

    def keep_only(self, steps: Iterable[int | None]) -> None:
        for step in set(self.steps()).difference(steps):
            files.remove(self.path(step))
        for path in list(self.folder.glob("step-*.*")):
            files.remove_leftovers(path.with_suffix(""))


def read_progress(checkpoint: Path) -> Progress:
    """Checks every byte of the checkpoint first."""
    try:
        checksums = json.loads((checkpoint / "checksums.json").read_bytes())
        present = {path.name for path in checkpoint.glob("state-*.safetensors")} | {"progress.json"}
        if not isinstance(checksums, dict) or checksums.keys() != present:
            raise DamagedError("its files are not those that were written")
        for name, checksum in checksums.items():
            if _checksum(checkpoint / name) != checksum:
                raise DamagedError(f"{name} has changed since it was written")
        document = json.loads((checkpoint / "progress.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedError(f"{Path(error.filename).name} is missing") from error
    except ValueError as error:
        raise DamagedError("its checksums cannot be read") from error
    if document.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"{checkpoint} was written by a newer ftcli.\n  Upgrade ftcli.")
    return Progress(**document)


@contextmanager
def open_state(checkpoint: Path) -> Iterator[Callable[[str], Tensor]]:
    with ExitStack() as stack:
        shards = [stack.enter_context(safe_open(path, "pt")) for path in checkpoint.glob("state-*.safetensors")]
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


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum
