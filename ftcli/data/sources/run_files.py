"""A glob or a folder may reach into a run, whose metrics and predictions are no data."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from ftcli.disk.manifest import Manifest, read_manifest


def is_run_file(path: Path, manifest_in: Callable[[Path], Manifest | None] = read_manifest) -> bool:
    """Whether ftcli wrote it."""
    return bool((manifest := manifest_in(path.parent)) and path.name in manifest.files)


def without_run_files(root: Path, names: Sequence[str]) -> list[str]:
    """Unless there is nothing else, as with runs/*/evaluations/*/*.jsonl: then they are what is meant."""
    manifest_in = cache(read_manifest)
    return [name for name in names if not is_run_file(root / name, manifest_in)] or list(names)
