"""Whether a local model is still the one that a run began with, and if not, which of its files differs."""

import hashlib
from pathlib import Path

from ftcli.data.sources.files import file_digest
from ftcli.disk.recognising import MODEL_FILE

Digests = dict[str, str]  # by file name
_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def model_digests(folder: Path) -> Digests:
    """Of all that could be its weights, configuration, tokenizer or code."""
    paths = sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and path.is_file())
    return {path.name: file_digest(path) for path in paths}


def fingerprint(digests: Digests) -> str:
    """One digest for a model's files."""
    return hashlib.sha256("".join(name + digest for name, digest in digests.items()).encode()).hexdigest()


def model_change(stored: str, before: Digests | None, now: Digests, runs_code: bool) -> str:
    """In words that follow the model's name; nothing if only notes and the like have come or gone.

    `stored` is its fingerprint in the run, and `before` the digests of that. The first release kept none.
    """

    def matters(name: str) -> bool:
        return bool(MODEL_FILE.fullmatch(name)) or name.endswith((".safetensors", *[".py"] * runs_code))

    if before is None:
        spare = [name for name in now if not matters(name)]
        guesses = ({n: now[n] for n in now if n not in new} for new in ([], spare, *([name] for name in spare)))
        return "" if stored in map(fingerprint, guesses) else "has other contents"
    for name in filter(matters, before | now):
        if before.get(name) != now.get(name):
            change = "is new" if name not in before else "differs" if name in now else "is gone"
            return f"has other contents: {name} {change}"
    return ""
