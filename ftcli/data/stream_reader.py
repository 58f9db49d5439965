"""Reads a streamed source as tokenised buffers, which follow from the files and the seed alone."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count, islice, takewhile
from typing import NamedTuple

import numpy as np

from ftcli.data.cache.blocks import FILTERED, MAX_ITEMS, BlockMaker, Check, Item, RecordBatch, Skipped, SortedBy
from ftcli.data.cache.store import Block, Store
from ftcli.data.cache.tokenising import Tokenised, Tokeniser, bad_rows
from ftcli.data.encode.merging import TOO_LONG, Merged
from ftcli.data.formats.conversation import Document, Row
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import RowFilter
from ftcli.data.records import DataError, Record
from ftcli.data.sources.files import DataFile, Found, Reading
from ftcli.data.sources.reading import read
from ftcli.data.stream_state import Position
from ftcli.disk.fingerprint import corpus_digest, joined_digest, value_digest
from ftcli.errors import RunError
from ftcli.recipe.compatibility import STREAMED_IMAGES
from ftcli.recipe.data import Overflow, Source

LANES = 8


class InterleavedFiles(Iterator[tuple[int, Record]]):
    """Each record with the number of its file. A file that ends leaves its lane to the next of `order`."""

    def __init__(
        self, files: list[DataFile], order: Sequence[int], reading: Reading, start: Position, most: int | None = None
    ) -> None:
        """`most` is the records to take of one file."""
        self._most = most
        self._files = files
        self._order = order
        self._reading = reading
        self._opened = start.opened
        self._lanes = deque(self._lane(number, given) for number, given in start.lanes)

    @property
    def position(self) -> Position:
        return Position(self._opened, [(number, given) for number, given, _ in self._lanes])

    def _lane(self, number: int, given: int) -> tuple[int, int, Iterator[Record]]:
        return number, given, islice(self._records(self._files[number]), given, self._most)

    def _records(self, file: DataFile) -> Iterator[Record]:
        """A fault that hides the rest of a file is a bad row, so that a run can be told to go on past it."""
        line = 0
        try:
            for record in read(file, self._reading):
                line = record.line
                yield record
        except DataError as error:
            place, cause, fix, _ = error.args
            fault = DataError(place, f"{cause}, so the rest of the file is not read", fix)
            self._reading.warnings.append(fault.cause)  # other bad rows are warned of only once
            yield Record(file.name, line + 1, fault)

    def __next__(self) -> tuple[int, Record]:
        while self._lanes or self._opened < len(self._order):
            if len(self._lanes) < LANES and self._opened < len(self._order):
                self._lanes.append(self._lane(self._order[self._opened], 0))
                self._opened += 1
            number, given, records = self._lanes.popleft()
            if record := next(records, None):
                self._lanes.append((number, given + 1, records))
                record.path = self._files[number].path
                return number, record
        raise StopIteration


BUFFER = (20_000, 16 << 20)  # at most so many rows and characters are shuffled together
SAMPLE = (2_000, 2 << 20)


class Buffer(NamedTuple):
    """Some of a source's records, tokenised."""

    epoch: int  # counts from 0
    start: Position
    block: Block
    digest: str  # of the records, as they were read


@dataclass(frozen=True)
class BufferReader:
    """Reads and tokenises one source."""

    source: Source
    found: Found
    make_block: BlockMaker

    def sample(self, times: int = 1) -> Buffer:
        """Returns the first records of files from all over the source, whatever the seed: `times` as many as usual."""
        files = self.found.files
        reading = self._reading()
        rows, characters = SAMPLE
        load = RecordBatch(times * rows, times * characters)
        # Where `where` keeps little, that must not be because the first few files have none.
        most = max(times * rows, MAX_ITEMS // len(files)) if self.source.where else None
        lanes = InterleavedFiles(files, shuffled(len(files), seed=0), reading, Position(), most)
        chooser = RowFilter(self.source)
        for file, record in takewhile(lambda _: not load.is_full, lanes):
            load.add(_item(file, *chooser.judged(record)))
        if not chooser.has_matched:
            reading.warnings += self._look_for_matches()
        try:
            chooser.require_kept()
        except DataError as error:
            raise DataError(f"A sample of {self.source.name}", *error.args[1:]) from error
        return self._buffer(0, Position(), load.items, reading)

    def _look_for_matches(self) -> list[str]:
        """Reads on, for what `where` names and the sample lacks. It raises if the source ends without that."""
        files = self.found.files
        chooser = RowFilter(self.source)
        records = InterleavedFiles(files, shuffled(len(files), seed=0), self._reading(), Position())
        for number, (_, record) in enumerate(records, 1):
            chooser.judged(record)
            if chooser.has_matched:
                return []
            if number == MAX_ITEMS:
                return [f"where has a column or a not that none of the first {number:,} rows of {self.source.name} has"]
        chooser.require_matches()
        return []

    def endless(self, seed: int | None, first_epoch: int, start: Position) -> Iterator[Buffer]:
        """Yields pass after pass over the files, each in a new order. A buffer ends with its pass."""
        files = self.found.files
        versions = file_versions(self.found)
        reading = self._reading()
        for epoch in count(first_epoch):
            chooser = RowFilter(self.source)
            is_whole_pass = not start.opened
            lanes = InterleavedFiles(files, shuffled(len(files), seed, epoch), reading, start)
            load = RecordBatch(*BUFFER)
            for file, record in lanes:
                load.add(_item(file, *chooser.judged(record)))
                if load.is_full:
                    self._require_unchanged(load.items, versions)
                    yield self._buffer(epoch, start, load.items, reading)
                    load = RecordBatch(*BUFFER)
                    start = lanes.position
            self._require_unchanged(load.items, versions)
            if is_whole_pass:
                chooser.require_matches()
            if load.items:
                yield self._buffer(epoch, start, load.items, reading)
            start = Position()

    def _require_unchanged(self, items: list[Item], versions: list[str]) -> None:
        """Raises if a file that these records came from has been written since the command began."""
        for number in sorted({number for number, _ in items}) if versions else ():
            file = self.found.files[number]
            if file.version() != versions[number]:
                raise RunError(f"{file.name} changed while it was streamed.\n  Restore it, and run the same command.")

    def _reading(self) -> Reading:
        return Reading(self.source, self.make_block.parser.wanted)

    def _buffer(self, epoch: int, start: Position, items: list[Item], reading: Reading) -> Buffer:
        digest = hashlib.sha256()
        for file, record in items:
            digest.update(ascii((file, record.line, record.raw if isinstance(record, Record) else None)).encode())
        block = self.make_block(items)
        block = replace(block, summary=replace(block.summary, warnings=block.summary.warnings + reading.warnings))
        reading.warnings.clear()
        return Buffer(epoch, start, block, digest.hexdigest())


def file_versions(found: Found) -> list[str]:
    """Returns the version of each file. The files of a Hub data set's commit cannot change, and have none."""
    if found.revision:
        return []
    with ThreadPoolExecutor() as pool:
        return list(pool.map(DataFile.version, found.files))


def contents_digest(found: Found) -> str:
    """Returns a digest of a whole streamed source. A remote file counts by its version, and is not downloaded."""
    if any(file.remote for file in found.files):
        return value_digest(found.revision or file_versions(found))
    return corpus_digest([file.path for file in found.files])


def _item(file: int, record: Record, is_kept: bool) -> Item:
    return file, record if is_kept else Skipped(record.line, FILTERED)


def shuffled(size: int, seed: int | None, *salt: int) -> list[int]:
    """The numbers below `size`; in order, if there is no seed."""
    return list(range(size) if seed is None else np.random.RandomState([seed, *salt]).permutation(size).tolist())


NO_IMAGES = (f"has an image, and {STREAMED_IMAGES.reason}", STREAMED_IMAGES.fix)


class SamplingTokeniser(Tokeniser):
    """Tokenises only a sample of a source that streams, and any other whole."""

    def buffers(self, source: Source, found: Found, check: Check | None = None) -> BufferReader:
        found = replace(found, files=list(map(replace, found.files)))  # unopened, so that they can go to a worker
        return BufferReader(
            source, found, BlockMaker(RecordParser(source, self.task), self.merger, (None, None), check)
        )

    def tokenise(self, key: str, source: Source, found: Found, sorted_by: SortedBy = (None, None)) -> Tokenised:
        if not source.streaming:
            return super().tokenise(key, source, found, sorted_by)
        sample = self.buffers(source, found).sample()
        # This much is quick. A run's identity has a digest of the whole source too; see `contents_digest`.
        marks = [sample.digest, str([file.size for file in found.files]), found.revision or ""]
        return Tokenised(key, source, found, joined_digest(marks), self._store(sample, source, found), cached=False)

    def enlarged(self, origin: Tokenised, times: int) -> Tokenised:
        sample = self.buffers(origin.source, origin.found).sample(times)
        return replace(origin, store=self._store(sample, origin.source, origin.found))

    def _store(self, sample: Buffer, source: Source, found: Found) -> Store:
        store = Store(sample.block, [file.name for file in found.files])
        if not len(store.rows):
            raise DataError(source.name, "has no rows", "Give another source.")
        if store.summary.bad and not self.skip_bad_rows:
            raise bad_rows(store.summary, whole=False)
        if store.rows["images"].any():
            raise DataError(store.place(int(store.rows["images"].argmax())), *NO_IMAGES)
        return store


@dataclass(frozen=True)
class LikeTheSample:
    """Makes a bad row of a later one that would have been built for, or refused, had it been in the sample."""

    formats: Collection[str]  # the sample's. They decide which stop tokens are trained
    overflow: Overflow

    def __call__(self, row: Row, merged: Merged) -> None:
        if isinstance(row, Document) not in {name == RAW_TEXT for name in self.formats}:
            cause = f"is {'' if isinstance(row, Document) else 'not '}raw text, unlike the stream's first rows"
            raise DataError(row.source, cause, "List raw text and conversations as separate sources.")
        if any(example.image_ids for example in merged.examples):
            raise DataError(row.source, *NO_IMAGES)
        if merged.dropped == TOO_LONG and self.overflow == Overflow.ERROR:
            cause = f"has {merged.length:,} tokens, which is over the limit"
            raise DataError(row.source, cause, "Change preprocessing.overflow.")
