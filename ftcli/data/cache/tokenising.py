"""Gives a source its store of tokens: from the cache, or built there on every core."""

import hashlib
import heapq
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache as once
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from ftcli.data.cache.blocks import (
    BAD_ROW,
    FILTERED,
    OVER_LIMIT,
    BlockMaker,
    Item,
    RecordBatch,
    Skipped,
    SortedBy,
    prompt_hash,
    rank,
)
from ftcli.data.cache.image_files import are_unchanged, contents_digest
from ftcli.data.cache.store import FAULTS_KEPT, Store, Summary, open_store, writing
from ftcli.data.encode.merging import NO_IMAGE, Merger
from ftcli.data.formats.conversation import Conversation, Query
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import selected
from ftcli.data.images.file import images_folder
from ftcli.data.records import DataError, Record
from ftcli.data.sources.files import Found, Reading
from ftcli.data.sources.reading import read_all
from ftcli.data.workers import in_parallel
from ftcli.disk import cache
from ftcli.disk.fingerprint import joined_digest
from ftcli.errors import InputError, RunError
from ftcli.observer import Observer
from ftcli.recipe.data import Source, Task
from ftcli.version import __version__, installed_version

BLOCK_ROWS = 500
IMAGE_BLOCK_ROWS = 32  # for a model that takes images, each of which is decoded
BLOCK_CHARACTERS = 1 << 20
_GIVE_UP = 100  # bad rows


@dataclass(frozen=True)
class Tokenised:
    """A source of the recipe, with its files and its store."""

    key: str  # in the recipe
    source: Source
    found: Found
    fingerprint: str  # of the files' contents, and their images'
    store: Store
    cached: bool

    @property
    def name(self) -> str:
        if len(self.found.files) == 1:
            return self.found.files[0].name
        return self.source.name


@dataclass
class Tokeniser:
    """Gives a source its store, and builds that if the cache has none."""

    merger: Merger
    task: Task
    skip_bad_rows: bool
    observer: Observer

    def __post_init__(self) -> None:
        """Gathers all that decides a row's tokens, apart from its source, for the cache's key."""
        merger = self.merger
        renderer = self.merger.renderer
        options = merger.options.model_dump(mode="json", exclude={"chat_template"})
        # The sample shows what else a template reads, such as today's date.
        rendering = renderer.templates, renderer.sample, renderer.stop_ids, list(renderer.leading_ids)
        # The merger's plain values: the length limit, the vocabulary's size, and any that a subclass adds.
        limits = [value for value in vars(merger).values() if isinstance(value, int | str | None)]
        processor = merger.images and merger.images.settings
        self._settings = _code_version(), merger.tokens.digest(), options, rendering, limits, merger.tools, processor

    def tokenise(self, key: str, source: Source, found: Found, sorted_by: SortedBy = (None, None)) -> Tokenised:
        """Returns the source with its store. Raises if it has bad rows, unless those are to be skipped.

        `key` is the source's key in the recipe, and `sorted_by` has the columns to group and stratify held-out rows by.
        """
        digests = [file.digest() for file in found.files]
        names = [file.name for file in found.files]
        options = source.model_dump(mode="json", exclude={"path", "weight", "config", "split", "revision"})
        by_prompt = bool(source.limit) and key.startswith("data.eval")
        options["limit"] = source.limit, by_prompt
        identity = self._settings, self.task, options, sorted_by, digests, names, [file.format for file in found.files]
        # Images' paths start from the data's own. This also keeps the cache's copies of them from being evicted.
        image_folders = []
        if self.merger.images:
            image_folders = [images_folder(file.path).name for file in found.files]
        folder = cache.entry("tokens", (identity, image_folders))
        store = _opened(folder, names)
        cached = True
        if store is None:
            with cache.locked(folder, lambda: self.observer.note(f"Waiting for another process to tokenise {key}")):
                store = _opened(folder, names)  # that process may have built it
                if store is None:
                    with cache.building(folder) as partial:
                        self._build(partial, source, found, sorted_by, by_prompt)
                        if digests != [file.digest() for file in found.files]:
                            raise RunError(f"{source.name} changed while it was read.\n  Run the command again.")
                    store = open_store(folder, names)
                    cached = False
        store = _without_stray_markers(store)
        if store.summary.bad and not self.skip_bad_rows:
            raise bad_rows(store.summary, whole=True)
        if store.image_files:
            digests.append(contents_digest(store.image_files))
        return Tokenised(key, source, found, joined_digest(digests), store, cached)

    def enlarged(self, origin: Tokenised, times: int) -> Tokenised:
        """Returns the source with so many times its usual sample. A source that is cached is whole already."""
        return origin

    def _build(self, folder: Path, source: Source, found: Found, sorted_by: SortedBy, by_prompt: bool) -> None:
        """Reads and tokenises a source, and writes its store in `folder`."""
        parser = RecordParser(source, self.task)
        reading = Reading(source, parser.wanted)
        done = 0
        sample = None
        if source.limit:  # a first pass over the source chooses the records
            kept = ((index, record) for index, (_, record, is_kept) in enumerate(_records(found, reading)) if is_kept)
            sample = _sample(kept, source.limit, parser, by_prompt)
        tasks = _tasks(found, reading, sample, IMAGE_BLOCK_ROWS if self.merger.images else BLOCK_ROWS)
        blocks = in_parallel(BlockMaker(parser, self.merger, sorted_by), tasks)
        with writing(folder) as writer, closing(blocks):
            try:
                for block in blocks:
                    writer.add(block)
                    done += int((block.arrays["rows"]["window"] == 0).sum())
                    self.observer.progress(f"Tokenising {source.name}", done, reading.share_read())
                    if writer.summary.bad >= _GIVE_UP and not self.skip_bad_rows:
                        raise bad_rows(writer.summary, whole=False)
            finally:
                self.observer.progress_done()
            writer.summary.warnings += dict.fromkeys(reading.warnings)


def _without_stray_markers(store: Store) -> Store:
    """Makes a bad row of each that has an `<image>` marker and no image, if other rows have images."""
    if NO_IMAGE not in store.summary.phrases or not store.rows["images"].any():
        return store
    rows = np.flatnonzero(store.rows["warning"] == store.summary.index(NO_IMAGE))
    store = store.without(rows, BAD_ROW)
    places = map(store.place, rows[:FAULTS_KEPT])
    faults = [(f"{place}: has an <image> marker, and no images column", "Add it.") for place in places]
    store.summary.faults = (store.summary.faults + faults)[:FAULTS_KEPT]
    store.summary.bad += len(rows)
    return store


def _opened(folder: Path, names: list[str]) -> Store | None:
    """Returns the store in a folder, or None if it is missing or damaged, or one of its images has changed."""
    try:
        store = open_store(folder, names)
    except (OSError, ValueError, InputError):
        return None
    if are_unchanged(store.image_files):
        return store
    return None


def _records(found: Found, reading: Reading) -> Iterator[tuple[int, Record, bool]]:
    return selected(reading.source, read_all(found, reading))


def _tasks(found: Found, reading: Reading, sample: set[int] | None, max_rows: int) -> Iterator[list[Item]]:
    """Yields a source's records, a block's worth at a time. Those that `where` or `sample` leave out are Skipped."""

    def new_batch() -> RecordBatch:
        return RecordBatch(rows_left=max_rows, characters_left=BLOCK_CHARACTERS, max_items=100 * BLOCK_ROWS)

    batch = new_batch()
    for index, (file, record, is_kept) in enumerate(_records(found, reading)):
        if not is_kept:
            batch.add((file, Skipped(record.line, FILTERED)))
        elif sample is not None and index not in sample:
            batch.add((file, Skipped(record.line, OVER_LIMIT)))
        else:
            batch.add((file, record))
        if batch.is_full:
            yield batch.items
            batch = new_batch()
    if batch.items:
        yield batch.items


def bad_rows(summary: Summary, whole: bool) -> InputError:
    """Returns the error that lists a source's first few bad rows. `whole` says that all of the source was read."""
    lines = []
    for fix, faults in groupby(summary.faults, key=itemgetter(1)):  # rows in a run with one fix share its line
        lines += [cause for cause, _ in faults]
        lines.append(f"  {fix}")
    count = "1 row is bad" if summary.bad == 1 else f"{summary.bad:,} rows are bad"
    if not whole:
        count = f"At least {count}"
    return InputError("\n".join([*lines, f"{count}. To drop and count bad rows, set data.on_error to skip."]))


@once
def _code_version() -> list[str | None]:
    """Returns a digest of the code that makes tokens, and the versions of the libraries that it calls."""
    package = Path(__file__).parents[2]
    files = sorted(path for folder in ("data", "recipe") for path in (package / folder).rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    libraries = ("transformers", "tokenizers", "jinja2", "pyarrow", "openpyxl", "pillow")
    return [code, sys.version, __version__, *map(installed_version, libraries)]


def _sample(records: Iterable[tuple[int, Record]], limit: int, parser: RecordParser, by_prompt: bool) -> set[int]:
    """Returns the numbers of the `limit` records that a source keeps. The choice depends on no seed.

    With `by_prompt`, prompts are drawn evenly, each with all its records. Evaluation takes a prompt's rows as its
    references, and a sample of rows would favour the prompts that have many, and lose most of those rows. Where no
    prompt repeats, the two samples are the same.
    """
    prompt_ranks: dict[int, int] = {}  # each prompt has the rank of its first record

    def order(numbered: tuple[int, Record]) -> tuple[int, int]:
        number, record = numbered
        record_rank = rank(b"%d" % number)
        prompt = _prompt_of(record, parser) if by_prompt else None
        if prompt is None:
            return record_rank, record_rank
        return prompt_ranks.setdefault(prompt, record_rank), record_rank

    return {number for number, _ in heapq.nsmallest(limit, records, key=order)}


def _prompt_of(record: Record, parser: RecordParser) -> int | None:
    """Returns the hash of a conversation's prompt or of a query. Any other record, or one with images, stands alone."""
    try:
        row = parser.parse(record)
    except DataError:  # it is reported if it is drawn
        return None
    if isinstance(row, Conversation) and not row.images:
        return prompt_hash(row, row.context(-1))
    if isinstance(row, Query):
        return prompt_hash(row.prompt, row.prompt.messages)
    return None
