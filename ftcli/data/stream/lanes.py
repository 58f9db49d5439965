"""Reads several of a source's files at once, a record from each in turn, and can go on from where it was."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ftcli.data.records import DataError, Record
from ftcli.data.sources.files import DataFile, Reading
from ftcli.data.sources.reading import read

LANES = 8


class Position(NamedTuple):
    """How far a pass over the files has come."""

    opened: int = 0  # files
    lanes: Sequence[Sequence[int]] = ()  # each open file's number, and the records that it has given


class Lanes(Iterator[tuple[int, Record]]):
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
