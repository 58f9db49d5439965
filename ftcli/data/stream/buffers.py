"""A streamed source as tokenised buffers. They follow from the files and the seed alone."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import NamedTuple

import numpy as np

from ftcli.data.cache.blocks import FILTERED, MOST_ITEMS, BlockMaker, Item, Load, Skipped
from ftcli.data.cache.store import Block
from ftcli.data.formats.shaping import RowFilter
from ftcli.data.records import DataError, Record
from ftcli.data.sources.files import DataFile, Found, Reading
from ftcli.data.stream.lanes import Lanes, Position
from ftcli.disk.fingerprint import corpus_digest, value_digest
from ftcli.errors import RunError
from ftcli.recipe.data import Source

BUFFER = (20_000, 16 << 20)  # at most so many rows and characters are shuffled together
SAMPLE = (2_000, 2 << 20)


class Buffer(NamedTuple):
    """Some of a source's records, tokenised."""

    epoch: int  # counts from 0
    start: Position
    block: Block
    digest: str  # of the records, as they were read


@dataclass(frozen=True)
class Buffers:
    """Reads and tokenises one source."""

    source: Source
    found: Found
    make_block: BlockMaker

    def sample(self, times: int = 1) -> Buffer:
        """Returns the first records of files from all over the source, whatever the seed: `times` as many as usual."""
        files = self.found.files
        reading = self._reading()
        rows, characters = SAMPLE
        load = Load(times * rows, times * characters)
        # Where `where` keeps little, that must not be because the first few files have none.
        most = max(times * rows, MOST_ITEMS // len(files)) if self.source.where else None
        lanes = Lanes(files, shuffled(len(files), seed=0), reading, Position(), most)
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
        records = Lanes(files, shuffled(len(files), seed=0), self._reading(), Position())
        for number, (_, record) in enumerate(records, 1):
            chooser.judged(record)
            if chooser.has_matched:
                return []
            if number == MOST_ITEMS:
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
            lanes = Lanes(files, shuffled(len(files), seed, epoch), reading, start)
            load = Load(*BUFFER)
            for file, record in lanes:
                load.add(_item(file, *chooser.judged(record)))
                if load.is_full:
                    self._require_unchanged(load.items, versions)
                    yield self._buffer(epoch, start, load.items, reading)
                    load = Load(*BUFFER)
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
