"""A manifest records the files that ftcli wrote in a folder, with the checksum of each.

It answers two questions for every command. May this file be removed or replaced? Only if it is listed, and unchanged.
Can what is read back be trusted? Only if every listed file is there, and unchanged.

A run, its model, each checkpoint, evaluation and export have a manifest each, which moves with the folder. A file is
listed before it appears and until it is gone, so a kill never leaves one of ours looking like the user's.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ftcli.disk import migrate, staging
from ftcli.disk.kinds import MANIFEST, Checksums, Fingerprint, Kind
from ftcli.errors import InputError, listing

FORMAT_VERSION = 1


def checksum(path: Path) -> int:
    """Returns the file's CRC-32."""
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


@dataclass
class Manifest:
    """The files that ftcli wrote in one folder."""

    folder: Path
    kind: Kind
    files: Checksums = field(default_factory=dict)
    step: int | None = None  # of the weights, in a model or an export
    made_from: Fingerprint = field(default_factory=dict)  # in an export or an evaluation

    def is_unchanged(self, name: str) -> bool:
        """Returns whether the file is listed and is there, as it was written."""
        path = self.folder / name
        if name not in self.files or not path.is_file():
            return False
        return self.files[name] is None or self.files[name] == checksum(path)

    def is_ours(self, name: str) -> bool:
        """Returns whether ftcli may remove or replace the file: it is listed, unchanged and not a link."""
        return not (self.folder / name).is_symlink() and self.is_unchanged(name)

    def is_free(self, name: str) -> bool:
        """Returns whether a file of this name can be written without loss: there is none, or it is ftcli's."""
        return not os.path.lexists(self.folder / name) or self.is_ours(name)

    def foreign(self) -> list[str]:
        """Returns the files in the folder that ftcli did not write, or that have changed since."""
        return sorted(name for name in staging.files_in(self.folder) if name != MANIFEST and not self.is_ours(name))

    def fault(self, matters: Callable[[str], bool] = lambda name: True) -> str:
        """Describes the first listed file that is missing or has changed, among those whose names `matters` accepts.

        The result is empty if all of them are as they were written.
        """
        for name in filter(matters, self.files):
            if not (self.folder / name).exists():
                return f"{name} is missing"
            if not self.is_unchanged(name):
                return f"{name} has changed since it was written"
        return ""

    def claim(self, *names: str) -> None:
        """Lists files that are about to be written, or added to. Until `seal`, any contents count as ours."""
        self.files |= dict.fromkeys(names)
        self.save()

    def seal(self, *names: str) -> None:
        """Records the checksums of claimed files, now that they are whole."""
        claimed = [name for name in names if name in self.files and self.files[name] is None]
        for name in claimed:
            if (self.folder / name).is_file():
                self.files[name] = checksum(self.folder / name)
            else:
                del self.files[name]
        self.save()

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file and lists it with its checksum. The caller must have checked `is_free`."""
        self.claim(name)
        staging.write_file(self.folder / name, content)
        self.seal(name)

    def set_aside(self, name: str) -> str:
        """Renames a changed file to NAME.changed, so that its name can be used again. Returns the new name."""
        aside = f"{name}.changed"
        number = 1
        while os.path.lexists(self.folder / aside):
            number += 1
            aside = f"{name}.changed-{number}"
        (self.folder / name).rename(self.folder / aside)
        return aside

    def remove(self, *names: str) -> None:
        """Deletes each of the named files that ftcli wrote and that is unchanged."""
        for name in filter(self.is_ours, names):
            (self.folder / name).unlink()
        self.files = {name: value for name, value in self.files.items() if os.path.lexists(self.folder / name)}
        self.save()

    def remove_folder(self) -> list[str]:
        """Deletes ftcli's files, and the folder too if nothing else is in it. Returns the files that stay."""
        foreign = self.foreign()
        if not foreign and not self.folder.is_symlink():
            with staging.staged(self.folder) as aside, suppress(OSError):  # a mount point cannot be renamed
                self.folder.rename(aside)  # so it vanishes at once, however long deleting takes
                return []
        self.remove(*self.files)
        if not self.files:
            (self.folder / MANIFEST).unlink()
        return foreign

    def save(self) -> None:
        """Writes the manifest into its folder."""
        document: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "step": self.step,
            "files": self.files,
        }
        if self.made_from:
            document["made_from"] = self.made_from
        staging.write_file(self.folder / MANIFEST, json.dumps(document, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """Returns the folder's manifest, or None if ftcli has written nothing there. Raises if it is damaged."""
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        migrate.require_readable(folder, document["format_version"], FORMAT_VERSION)
        files = dict(document["files"])
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise ValueError("a file is outside the folder")
        return Manifest(folder, Kind(document["kind"]), files, document["step"], dict(document.get("made_from", {})))
    except (FileNotFoundError, NotADirectoryError):
        return _implied_manifest(folder)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged.\n  Restore it from a copy, or delete it.") from error


def _implied_manifest(folder: Path) -> Manifest | None:
    """Returns the manifest that follows from a folder's contents. A checkpoint lists its files in checksums.json."""
    if folder.name.startswith("step-"):
        checksums = staging.json_object(folder / "checksums.json")
        if "progress.json" in checksums:
            files = {name: value for name, value in checksums.items() if "/" not in name}
            files["checksums.json"] = zlib.crc32(json.dumps(checksums).encode())  # as a checkpoint writes it
            return Manifest(folder, Kind.CHECKPOINT, files)
    found = migrate.unlisted_folder(folder)
    if found is None:
        return None
    kind, names = found
    return Manifest(folder, kind, {name: None for name in names if (folder / name).is_file()})


def manifest_of(folder: Path, kind: Kind) -> Manifest:
    """Returns the folder's manifest if it is of this kind, or else an empty manifest, which protects every file."""
    found = read_manifest(folder)
    return found if found and found.kind == kind else Manifest(folder, kind)


def listed(folder: Path, kind: Kind, step: int | None = None, made_from: Fingerprint | None = None) -> Manifest:
    """Writes and returns a manifest that lists every file in a folder that ftcli has just filled."""
    files: Checksums = {name: checksum(folder / name) for name in staging.files_in(folder)}
    manifest = Manifest(folder, kind, files, step, made_from or {})
    manifest.save()
    return manifest


@contextmanager
def writing_folder(
    path: Path, kind: Kind, step: int | None = None, made_from: Fingerprint | None = None
) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then take the place of those that ftcli wrote in `path` before.

    Any other file there stays as it is. If one is in the way, nothing is changed.
    """
    with staging.staged_folder(path) as partial:
        yield partial
        new = listed(partial, kind, step, made_from)
        old = manifest_of(path, kind)
        staging.flush(partial)
        taken = [name for name in new.files if not old.is_free(name)]
        if taken:
            raise in_the_way(path, taken)
        found = read_manifest(path)
        if found and found.kind != kind:
            raise in_the_way(path, [MANIFEST])
        if old.files:
            old.remove(*old.files)
        staging.move_in(partial, path)


def in_the_way(folder: Path, names: list[str]) -> InputError:
    """Returns the error for files of the user's that stand where ftcli must write."""
    cause = f"{folder} holds {listing(names)}, which ftcli did not write, or which has changed since."
    return InputError(f"{cause}\n  Move that away or delete it, and run the same command.")


def sealed(page: str) -> str:
    """Returns an HTML page with its checksum appended. A report may lie in any folder, so no manifest lists it."""
    return f"{page}<!-- crc32 {zlib.crc32(page.encode())} -->\n"


def is_our_page(path: Path) -> bool:
    """Returns whether the file is an HTML page that ftcli wrote, and is unchanged."""
    if not path.is_file():
        return False
    text = path.read_bytes().decode(errors="replace")
    page, mark, _ = text.rpartition("<!-- crc32 ")
    if mark:
        return text == sealed(page)
    return migrate.is_unsealed_page(text)
