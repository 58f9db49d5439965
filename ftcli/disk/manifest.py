"""The record of what ftcli wrote in a folder, with each file's checksum.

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
from itertools import count
from pathlib import Path

from ftcli.disk import migrate, staging
from ftcli.disk.kinds import MANIFEST, Checksums, Fingerprint, Kind
from ftcli.errors import InputError, listing

FORMAT_VERSION = 1


def checksum(path: Path) -> int:
    """The file's CRC-32."""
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
        """Whether the file is listed and is there, as it was written."""
        path = self.folder / name
        if name not in self.files or not path.is_file():
            return False
        return self.files[name] is None or self.files[name] == checksum(path)

    def is_ours(self, name: str) -> bool:
        """Whether ftcli may remove or replace it."""
        return not (self.folder / name).is_symlink() and self.is_unchanged(name)

    def is_free(self, name: str) -> bool:
        """Whether writing it would lose nothing."""
        return not os.path.lexists(self.folder / name) or self.is_ours(name)

    def foreign(self) -> list[str]:
        """The files in the folder that are not ftcli's, or no longer."""
        return sorted(name for name in staging.files_in(self.folder) if name != MANIFEST and not self.is_ours(name))

    def fault(self, matters: Callable[[str], bool] = lambda name: True) -> str:
        """What is wrong with the first listed file that is missing or has changed; nothing if none has."""
        for name in (name for name in self.files if matters(name) and not self.is_unchanged(name)):
            return f"{name} " + ("has changed since it was written" if (self.folder / name).exists() else "is missing")
        return ""

    def claim(self, *names: str) -> None:
        """Lists files that are about to be written, or added to. Until `seal`, any contents count as ours."""
        self.files |= dict.fromkeys(names)
        self.save()

    def seal(self, *names: str) -> None:
        """Records the checksums of claimed files, now that they are whole."""
        for name in (name for name in names if self.files.get(name, 0) is None):
            if (self.folder / name).is_file():
                self.files[name] = checksum(self.folder / name)
            else:
                del self.files[name]
        self.save()

    def write(self, name: str, content: str | bytes) -> None:
        """The caller has seen that the name is free."""
        self.claim(name)
        staging.write_file(self.folder / name, content)
        self.seal(name)

    def set_aside(self, name: str) -> str:
        """Frees a name that a changed file has, by giving that another. Returns the new name."""
        names = (f"{name}.changed" + f"-{number}" * (number > 1) for number in count(1))
        aside = next(one for one in names if not os.path.lexists(self.folder / one))
        (self.folder / name).rename(self.folder / aside)
        return aside

    def remove(self, *names: str) -> None:
        """Removes those of these files that are ours."""
        for name in filter(self.is_ours, names):
            (self.folder / name).unlink()
        self.files = {name: value for name, value in self.files.items() if os.path.lexists(self.folder / name)}
        self.save()

    def remove_folder(self) -> list[str]:
        """Removes all that is ours, and the folder too if nothing else is in it. Returns the files that stay."""
        if not (foreign := self.foreign()) and not self.folder.is_symlink():
            with staging.staged(self.folder) as aside, suppress(OSError):  # a mount point cannot be renamed
                self.folder.rename(aside)  # so it vanishes at once, however long deleting takes
                return []
        self.remove(*self.files)
        if not self.files:
            (self.folder / MANIFEST).unlink()
        return foreign

    def save(self) -> None:
        document = {"format_version": FORMAT_VERSION, "kind": self.kind, "step": self.step, "files": self.files}
        document |= {"made_from": self.made_from} if self.made_from else {}
        staging.write_file(self.folder / MANIFEST, json.dumps(document, indent=2) + "\n")


def read_manifest(folder: Path) -> Manifest | None:
    """None if ftcli has written nothing there."""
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
    """The folder's manifest if it is of this kind. Otherwise an empty one, under which nothing there is ours."""
    found = read_manifest(folder)
    return found if found and found.kind == kind else Manifest(folder, kind)


def listed(folder: Path, kind: Kind, step: int | None = None, made_from: Fingerprint | None = None) -> Manifest:
    """Gives a folder that ftcli has just filled its manifest."""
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
        if taken or (not old.files and (other := read_manifest(path)) and other.kind != kind):
            raise in_the_way(path, taken or [MANIFEST])
        if old.files:
            old.remove(*old.files)
        staging.move_in(partial, path)


def in_the_way(folder: Path, names: list[str]) -> InputError:
    """The error for files of the user's that stand where ftcli must write."""
    cause = f"{folder} holds {listing(names)}, which ftcli did not write, or which has changed since."
    return InputError(f"{cause}\n  Move that away or delete it, and run the same command.")


def sealed(page: str) -> str:
    """An HTML page that carries its own checksum, since it may lie in any folder."""
    return f"{page}<!-- crc32 {zlib.crc32(page.encode())} -->\n"


def is_our_page(path: Path) -> bool:
    """Whether ftcli wrote it, and it is unchanged."""
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    page, mark, _ = text.rpartition("<!-- crc32 ")
    if mark:
        return text == sealed(page)
    return migrate.is_unsealed_page(text)
