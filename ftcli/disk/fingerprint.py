"""Computes the digests by which a run, an export, an evaluation or a ranking records what it was made from.

A Fingerprint names each source and gives its digest. It is stored with the result, and compared before that is reused.
A step's number, a path or a time never stands for contents.
"""

import ast
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, repeat
from pathlib import Path

from ftcli.disk.kinds import MODEL_FILE, Fingerprint
from ftcli.disk.manifest import checksum, read_manifest

WEIGHTS = "weights"  # the name in a Fingerprint of the model that was used
CORPUS_BYTES = 16 << 30  # the most that is read of a streamed corpus for its digest
_BLOCK = 1 << 18
_FILE = "file "  # in a Fingerprint, this and a path


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joined_digest(digests: Sequence[str]) -> str:
    """Combines several digests into a single digest. A digest that is alone is returned as it is."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def value_digest(value: object) -> str:
    """Returns a digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def weights_digest(folder: Path) -> str:
    """Returns a digest of a saved model with its tokenizer and template, or of a checkpoint.

    The weights are not read again if the manifest has their checksums. Opening a model checks those.
    """
    manifest = read_manifest(folder)
    known = manifest.files if manifest else {}
    checksums = {}
    for path in folder.glob("*"):
        if path.suffix == ".safetensors":
            checksums[path.name] = known.get(path.name) or checksum(path)
        elif MODEL_FILE.fullmatch(path.name):
            checksums[path.name] = checksum(path)
    return value_digest(checksums)


def code_digest(path: Path) -> str:
    """Returns a digest of a Python file, and of the modules beside it that it imports."""
    files = [path]
    for file in files:  # the list grows as imports are found
        files += [module for module in dict.fromkeys(_imported(file, path.parent)) if module not in files]
    return joined_digest(list(map(file_digest, files)))


def _imported(file: Path, home: Path) -> Iterator[Path]:
    """Yields the files under `home` that a file's import statements name. The file is not run."""
    with suppress(SyntaxError, ValueError):  # loading it says what is wrong
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _module_files(home, alias.name)
            elif isinstance(node, ast.ImportFrom):
                start = file.parents[node.level - 1] if 0 < node.level <= len(file.parents) else home
                for alias in node.names:
                    yield from _module_files(start, f"{node.module or ''}.{alias.name}".lstrip("."))


def _module_files(folder: Path, dotted: str) -> Iterator[Path]:
    """Yields the files under `folder` that importing a dotted name would run."""
    for name in dotted.split("."):
        yield from filter(Path.is_file, (folder / f"{name}.py", folder / name / "__init__.py"))
        folder /= name


def corpus_digest(paths: Sequence[Path]) -> str:
    """Returns a digest of files that may be too large to read first.

    Up to CORPUS_BYTES every byte counts. Beyond that, the sizes do, and that many bytes in evenly spaced blocks.
    """
    sizes = [path.stat().st_size for path in paths]
    stride = _BLOCK * max(1, -(-sum(sizes) // CORPUS_BYTES))
    firsts = [0] * len(paths)
    if stride > _BLOCK:  # the spacing runs on from file to file, as if they were joined
        firsts = [-bytes_before % stride for bytes_before in accumulate(sizes[:-1], initial=0)]
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(_blocks_digest, paths, map(range, firsts, sizes, repeat(stride))))
    return value_digest([sizes, digests])


def _blocks_digest(path: Path, starts: range) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()


def files_fingerprint(paths: Iterable[Path], home: Path) -> Fingerprint:
    """Returns the digests of data and code files. They are named from `home`, so that the project can move."""
    return {_FILE + os.path.relpath(path, home): _content_digest(path) for path in paths}


def changed_files(fingerprint: Fingerprint, home: Path) -> list[Path]:
    """Returns the fingerprint's files that now have other contents. A file that is gone has not changed."""
    changed = []
    for name in fingerprint:
        if not name.startswith(_FILE):
            continue
        path = Path(os.path.abspath(home / name.removeprefix(_FILE)))
        if path.is_file() and _content_digest(path) != fingerprint[name]:
            changed.append(path)
    return changed


def _content_digest(path: Path) -> str:
    return code_digest(path) if path.suffix == ".py" else file_digest(path)
