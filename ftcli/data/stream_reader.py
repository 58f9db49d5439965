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

LANES = 8  # the files that are open at once
BUFFER = (20_000, 16 << 20)  # at most so many rows and characters are shuffled together
SAMPLE = (2_000, 2 << 20)  # and so many are tokenised before step 1
_NO_IMAGES = (f"has an image, and {STREAMED_IMAGES.reason}", STREAMED_IMAGES.fix)


class InterleavedFiles(Iterator[tuple[int, Record]]):
    """Reads several files at once, a record from each in turn, and yields each record with its file's number.

    Each open file has a lane. A file that ends leaves its lane to the next file of `order`.
    """

    def __init__(
        self,
        files: list[DataFile],
        order: Sequence[int],
        reading: Reading,
        start: Position,
        max_records: int | None = None,
    ) -> None:
        """Goes on from `start`, and takes at most `max_records` from any one file."""
        self._max_records = max_records
        self._files = files
        self._order = order
        self._reading = reading
        self._opened = start.opened
        self._lanes = deque(self._lane(number, given) for number, given in start.lanes)

    @property
    def position(self) -> Position:
        return Position(self._opened, [(number, given) for number, given, _ in self._lanes])

    def _lane(self, number: int, given: int) -> tuple[int, int, Iterator[Record]]:
        return number, given, islice(self._records(self._files[number]), given, self._max_records)

    def _records(self, file: DataFile) -> Iterator[Record]:
        """Yields a file's records. A fault that hides the rest of it becomes a bad row, which a run can skip."""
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
            record = next(records, None)
            if record:
                self._lanes.append((number, given + 1, records))
                record.path = self._files[number].path
                return number, record
        raise StopIteration


class Buffer(NamedTuple):
    """Holds some of a source's records, tokenised, and says where in the source they begin."""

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
        batch = RecordBatch(times * rows, times * characters)
        # Where `where` keeps little, that must not be because the first few files have none.
        max_records = None
        if self.source.where:
            max_records = max(times * rows, MAX_ITEMS // len(files))
        records = InterleavedFiles(files, shuffled(len(files), seed=0), reading, Position(), max_records)
        row_filter = RowFilter(self.source)
        for file, record in takewhile(lambda _: not batch.is_full, records):
            batch.add(_item(file, *row_filter.judged(record)))
        if not row_filter.has_matched:
            reading.warnings += self._look_for_matches()
        try:
            row_filter.require_kept()
        except DataError as error:
            raise DataError(f"A sample of {self.source.name}", *error.args[1:]) from error
        return self._buffer(0, Position(), batch.items, reading)

    def _look_for_matches(self) -> list[str]:
        """Reads past the sample for a column or value that `where` names, and returns a warning if it gives up.

        It raises if the source ends without one.
        """
        files = self.found.files
        row_filter = RowFilter(self.source)
        records = InterleavedFiles(files, shuffled(len(files), seed=0), self._reading(), Position())
        for number, (_, record) in enumerate(records, 1):
            row_filter.judged(record)
            if row_filter.has_matched:
                return []
            if number == MAX_ITEMS:
                return [
                    f"The where filter names a column or a value that is in none of the first {number:,} rows of "
                    f"{self.source.name}"
                ]
        row_filter.require_matches()
        return []

    def endless(self, seed: int | None, first_epoch: int, start: Position) -> Iterator[Buffer]:
        """Yields buffers for ever, with the files in a new order in each epoch. No buffer spans two epochs."""
        files = self.found.files
        versions = file_versions(self.found)
        reading = self._reading()
        for epoch in count(first_epoch):
            row_filter = RowFilter(self.source)
            is_whole_pass = not start.opened
            records = InterleavedFiles(files, shuffled(len(files), seed, epoch), reading, start)
            batch = RecordBatch(*BUFFER)
            for file, record in records:
                batch.add(_item(file, *row_filter.judged(record)))
                if batch.is_full:
                    self._require_unchanged(batch.items, versions)
                    yield self._buffer(epoch, start, batch.items, reading)
                    batch = RecordBatch(*BUFFER)
                    start = records.position
            self._require_unchanged(batch.items, versions)
            if is_whole_pass:
                row_filter.require_matches()
            if batch.items:
                yield self._buffer(epoch, start, batch.items, reading)
            start = Position()

    def _require_unchanged(self, items: list[Item], versions: list[str]) -> None:
        """Raises if a file that these records came from has been written since the command began."""
        if not versions:
            return
        for number in sorted({number for number, _ in items}):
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
    """Returns a record to tokenise; or, if `where` leaves it out, a marker by which it is only counted."""
    if is_kept:
        return file, record
    return file, Skipped(record.line, FILTERED)


def shuffled(size: int, seed: int | None, *salt: int) -> list[int]:
    """Returns the numbers below `size`, shuffled by the seed and the salt; or in order, if there is no seed."""
    if seed is None:
        return list(range(size))
    return list(np.random.RandomState([seed, *salt]).permutation(size).tolist())


class SamplingTokeniser(Tokeniser):
    """Tokenises only a sample of a source that streams, and any other whole."""

    def reader(self, source: Source, found: Found, check: Check | None = None) -> BufferReader:
        """Returns a reader of a streamed source, which can be sent to another process."""
        found = replace(found, files=list(map(replace, found.files)))  # unopened, so that they can go to a worker
        return BufferReader(
            source, found, BlockMaker(RecordParser(source, self.task), self.merger, (None, None), check)
        )

    def tokenise(self, key: str, source: Source, found: Found, sorted_by: SortedBy = (None, None)) -> Tokenised:
        if not source.streaming:
            return super().tokenise(key, source, found, sorted_by)
        sample = self.reader(source, found).sample()
        # This much is quick. A run's identity has a digest of the whole source too; see `contents_digest`.
        marks = [sample.digest, str([file.size for file in found.files]), found.revision or ""]
        return Tokenised(key, source, found, joined_digest(marks), self._store(sample, source, found), cached=False)

    def enlarged(self, origin: Tokenised, times: int) -> Tokenised:
        """Returns a streamed source with `times` as many of its first rows tokenised."""
        sample = self.reader(origin.source, origin.found).sample(times)
        return replace(origin, store=self._store(sample, origin.source, origin.found))

    def _store(self, sample: Buffer, source: Source, found: Found) -> Store:
        store = Store(sample.block, [file.name for file in found.files])
        if not len(store.rows):
            raise DataError(source.name, "has no rows", "Give another source.")
        if store.summary.bad and not self.skip_bad_rows:
            raise bad_rows(store.summary, whole=False)
        if store.rows["images"].any():
            raise DataError(store.place(int(store.rows["images"].argmax())), *_NO_IMAGES)
        return store


@dataclass(frozen=True)
class LikeTheSample:
    """Checks a stream's later rows. It raises for one that would have changed or stopped the run, had it come first."""

    formats: Collection[str]  # the sample's. They decide which stop tokens are trained
    overflow: Overflow

    def __call__(self, row: Row, merged: Merged) -> None:
        is_text = isinstance(row, Document)
        if not any((name == RAW_TEXT) == is_text for name in self.formats):
            kind = "raw text" if is_text else "not raw text"
            cause = f"is {kind}, unlike the stream's first rows"
            raise DataError(row.source, cause, "List raw text and conversations as separate sources.")
        if any(example.image_ids for example in merged.examples):
            raise DataError(row.source, *_NO_IMAGES)
        if merged.dropped == TOO_LONG and self.overflow == Overflow.ERROR:
            cause = f"has {merged.length:,} tokens, which is over the limit"
            raise DataError(row.source, cause, "Change preprocessing.overflow.")
