"""A source to its store: from the cache, or built there."""

import hashlib
import heapq
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path

from ftcli.data.cache.blocks import BlockMaker, Item, rank
from ftcli.data.cache.store import Store, Summary, writing
from ftcli.data.cache.workers import in_parallel
from ftcli.data.encode.merging import Merger
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import Record
from ftcli.data.sources.files import Found, Reading, joined_digest
from ftcli.data.sources.reading import read_all
from ftcli.disk import cache
from ftcli.errors import InputError, RunError
from ftcli.observer import Observer
from ftcli.recipe.data import Source, Task
from ftcli.version import __version__, installed_version

BLOCK_ROWS = 500
BLOCK_CHARACTERS = 1 << 20
_GIVE_UP = 100  # bad rows


@dataclass(frozen=True)
class Tokenised:
    """A source of the recipe, with its files and its store."""

    key: str  # in the recipe
    source: Source
    found: Found
    fingerprint: str  # of the files' contents
    store: Store
    cached: bool

    @property
    def name(self) -> str:
        return self.found.files[0].name if len(self.found.files) == 1 else self.source.name


@dataclass
class Tokeniser:
    """Gives a source its store, and builds that if the cache has none."""

    merger: Merger
    task: Task
    skip_bad_rows: bool
    observer: Observer

    def __post_init__(self) -> None:
        merger = self.merger
        renderer = self.merger.renderer
        options = merger.options.model_dump(mode="json", exclude={"chat_template"})
        # The sample shows what else a template reads, such as today's date.
        rendering = renderer.templates, renderer.sample, renderer.stop_ids, list(renderer.leading_ids)
        limits = [value for value in vars(merger).values() if isinstance(value, int | None)]
        self._settings = _code_version(), merger.tokens.digest(), options, rendering, limits

    def tokenise(self, key: str, source: Source, found: Found) -> Tokenised:
        digests = [file.digest() for file in found.files]
        names = [file.name for file in found.files]
        options = source.model_dump(mode="json", exclude={"path", "weight", "config", "split", "revision"})
        identity = self._settings, self.task, options, digests, names, [file.format for file in found.files]
        folder = cache.entry("tokens", identity)
        store = _opened(folder, names)
        cached = True
        if store is None:
            with cache.locked(folder, lambda: self.observer.note(f"Waiting for another process to tokenise {key}")):
                if (store := _opened(folder, names)) is None:
                    with cache.building(folder) as partial:
                        self._build(partial, source, found)
                        if digests != [file.digest() for file in found.files]:
                            raise RunError(f"{source.name} changed while it was read.\n  Run the command again.")
                    store = Store(folder, names)
                    cached = False
        if store.summary.bad and not self.skip_bad_rows:
            raise _bad_rows(store.summary, whole=True)
        return Tokenised(key, source, found, joined_digest(digests), store, cached)

    def _build(self, folder: Path, source: Source, found: Found) -> None:
        parser = RecordParser(source, self.task)
        reading = Reading(source, parser.wanted)
        done = 0
        blocks = in_parallel(BlockMaker(parser, self.merger), _tasks(found, reading))
        with writing(folder) as writer, closing(blocks):
            try:
                for block in blocks:
                    writer.add(block)
                    done += int((block.arrays["rows"]["window"] == 0).sum())
                    self.observer.progress(f"Tokenising {source.name}", done, reading.share_read())
                    if writer.summary.bad >= _GIVE_UP and not self.skip_bad_rows:
                        raise _bad_rows(writer.summary, whole=False)
            finally:
                self.observer.progress_done()
            writer.summary.warnings += dict.fromkeys(reading.warnings)


def _opened(folder: Path, names: list[str]) -> Store | None:
    try:
        return Store(folder, names)
    except (OSError, ValueError, InputError):
        return None


def _tasks(found: Found, reading: Reading) -> Iterator[list[Item]]:
    sample = None
    if limit := reading.source.limit:
        count = sum(1 for _ in read_all(found, reading))
        sample = set(heapq.nsmallest(limit, range(count), key=lambda index: rank(b"%d" % index)))
    task: list[Item] = []
    rows = size = 0
    for index, (file, record) in enumerate(read_all(found, reading)):
        wanted = sample is None or index in sample
        task.append((file, record if wanted else record.line))
        rows = rows + wanted
        size = size + _size(record) * wanted
        if rows >= BLOCK_ROWS or size >= BLOCK_CHARACTERS or len(task) >= 100 * BLOCK_ROWS:
            yield task
            task = []
            rows = 0
            size = 0
    if task:
        yield task


def _size(record: Record) -> int:
    values = record.raw.values() if isinstance(record.raw, dict) else [record.raw]
    return sum(len(value) for value in values if isinstance(value, str))


def _bad_rows(summary: Summary, whole: bool) -> InputError:
    lines = []
    for index, (cause, fix) in enumerate(summary.faults):
        repeated = any(fix == later for _, later in summary.faults[index + 1 : index + 2])
        lines += [cause] if repeated else [cause, f"  {fix}"]
    count = f"{'' if whole else 'At least '}{summary.bad:,} {'row is' if summary.bad == 1 else 'rows are'} bad"
    return InputError("\n".join([*lines, f"{count}. To drop and count bad rows, set data.on_error to skip."]))


@once
def _code_version() -> list[str | None]:
    """The source that makes tokens, and the versions of the libraries that it calls."""
    package = Path(__file__).parents[2]
    files = sorted(path for folder in ("data", "recipe") for path in (package / folder).rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    libraries = ("transformers", "tokenizers", "jinja2", "pyarrow", "openpyxl")
    return [code, sys.version, __version__, *map(installed_version, libraries)]
