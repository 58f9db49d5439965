"""One streamed source's rows, one after another, with every row accounted for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from ftcli.data.cache import findings
from ftcli.data.cache.blocks import EVALUATED
from ftcli.data.cache.splits import Share, Split
from ftcli.data.cache.store import Store
from ftcli.data.cache.tokenising import Tokenised, bad_rows
from ftcli.data.example import Example
from ftcli.data.stream.buffers import Buffer, shuffled
from ftcli.data.stream.lanes import Position
from ftcli.data.stream.sample import LikeTheSample, SamplingTokeniser
from ftcli.data.stream.seen import Seen
from ftcli.data.workers import Ahead
from ftcli.errors import InputError


class Cursor(BaseModel):
    """Where a source has come to. The counts are of all the buffers that it has begun."""

    epoch: int = 0
    start: Position = Position()  # of its buffer
    digest: str = ""  # of that buffer's records
    tokens: str = ""  # a digest of what they gave, for ranks to compare
    size: int = 0  # that buffer's rows
    taken: int = 0  # of those
    buffers: int = 0
    read: int = 0
    truncated: int = 0
    dropped: dict[str, int] = {}
    seen: Seen = Seen()

    def facts(self) -> dict[str, Any]:
        return {"epochs_begun": self.epoch + 1} | self.model_dump(include={"read", "truncated", "dropped"})


class Feed:
    """Gives out each buffer's rows in a shuffled order, while another process makes the next buffer."""

    def __init__(
        self,
        origin: Tokenised,
        tokeniser: SamplingTokeniser,
        seed: int | None,
        cursor: Cursor,
        evaluated: Split | None,
        warn: Callable[[str], None],
    ) -> None:
        """Rows that have the prompt of an `evaluated` row are dropped."""
        self.origin = origin
        self._evaluated = evaluated
        self.cursor = cursor
        self._tokeniser = tokeniser
        self._seed = seed
        self._warn = warn
        self._said = set(_warnings(self._split(origin.store)))  # as the sample's were, before step 1
        self._rows: Split | None = None
        self._order: list[int] = []
        check = LikeTheSample(list(origin.store.summary.shapes), tokeniser.merger.options.overflow)
        buffers = tokeniser.buffers(origin.source, origin.found, check)
        self.buffers = Ahead(partial(buffers.endless, seed, cursor.epoch, cursor.start))

    def next_row(self) -> Example:
        epoch = self.cursor.epoch
        while self._rows is None or self.cursor.taken == len(self._rows):
            if self.cursor.epoch > epoch + 1:
                raise InputError(f"A whole pass over {self.origin.name} gave no row.\n  Restore its files, and resume.")
            self._begin(self.buffers.take())
        self.cursor.taken += 1
        return self._rows[self._order[self.cursor.taken - 1]]

    def _begin(self, buffer: Buffer) -> None:
        store = Store(buffer.block, self.origin.store.names)
        rows = self._split(store)
        if store.summary.bad and not self._tokeniser.skip_bad_rows:
            raise bad_rows(store.summary, whole=False)
        if self._evaluated is not None:
            rows = rows.without(rows.overlap(self._evaluated), EVALUATED)
        is_resumed = self._rows is None and self.cursor.buffers  # so it is the one that the run stopped in
        if not is_resumed:
            self._count(buffer, rows)
            self._warn_of_what_is_new(rows)
        elif buffer.digest != self.cursor.digest or len(rows) != self.cursor.size:
            fix = "Restore it, or pass --overwrite."
            raise InputError(f"{self.origin.name} has changed since this run stopped.\n  {fix}")
        self._rows = rows
        self.cursor.tokens = rows.digest().hex()
        self._order = shuffled(len(rows), self._seed, self.cursor.epoch, self.cursor.buffers)

    def _split(self, store: Store) -> Split:
        return Split("train", [Share(replace(self.origin, store=store), np.arange(len(store.rows)))])

    def _count(self, buffer: Buffer, rows: Split) -> None:
        before = self.cursor
        if (before.epoch, buffer.epoch) == (0, 1):
            self._warn(f"{self.origin.name} has ended after {before.read:,} rows, which will now be repeated")
        dropped = Counter({reason: rows.records(mask) for reason, mask in rows.phrases("dropped").items()})
        self.cursor = Cursor(
            epoch=buffer.epoch,
            start=buffer.start,
            digest=buffer.digest,
            size=len(rows),
            buffers=before.buffers + 1,
            read=before.read + rows.read,
            truncated=before.truncated + rows.records(rows.column("truncated")),
            dropped=dropped + Counter(before.dropped),
            seen=before.seen | Seen.in_rows(rows),
        )

    def _warn_of_what_is_new(self, rows: Split) -> None:
        for kind, text in _warnings(rows).items():
            if kind not in self._said:
                self._said.add(kind)
                self._warn(f"Further on in {self.origin.name}: {text}")


def _warnings(rows: Split) -> dict[str, str]:
    return {text: text for text in rows.shares[0].origin.store.summary.warnings} | findings.losses_by_kind(rows)
