"""The examples of each step, from sources that are tokenised while the run trains.

Every rank reads all of the stream, so the number of ranks changes nothing.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.cache import findings
from ftcli.data.cache.blocks import EVALUATED
from ftcli.data.cache.splits import Share, Split
from ftcli.data.cache.store import Store
from ftcli.data.cache.tokenising import Tokenised, bad_rows
from ftcli.data.dataset import InTurn
from ftcli.data.example import Example, Examples
from ftcli.data.labels import labels_among
from ftcli.data.stream_reader import Buffer, LikeTheSample, SamplingTokeniser, shuffled
from ftcli.data.stream_state import Cursor, Seen, first_two
from ftcli.data.workers import Ahead
from ftcli.errors import InputError, RunError


class ShuffleBuffer:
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
            seen=before.seen | _seen_in(rows),
        )

    def _warn_of_what_is_new(self, rows: Split) -> None:
        for kind, text in _warnings(rows).items():
            if kind not in self._said:
                self._said.add(kind)
                self._warn(f"Further on in {self.origin.name}: {text}")


def _seen_in(rows: Split) -> Seen:
    """Returns the facts of a sample, a buffer or a whole split."""
    if not len(rows):
        return Seen()
    summaries = [share.origin.store.summary for share in rows.shares]
    return Seen(
        systems=first_two(text for summary in summaries for text in summary.systems),
        labels=labels_among(text for summary in summaries for text in summary.answers),
        longest=int(rows.column("longest")[rows.used].max()),
        long_answer=findings.long_answer(rows),
    )


def _warnings(rows: Split) -> dict[str, str]:
    return {text: text for text in rows.shares[0].origin.store.summary.warnings} | findings.losses_by_kind(rows)


_GOLDEN = (5**0.5 - 1) / 2  # the fractions of its multiples lie as evenly as any can
_STEPS_HELD = 3  # the last that was trained, this one, and the next


class _Step(NamedTuple):
    rows: list[Example]
    cursors: dict[str, Cursor]  # after them, by the source's key


class Stream(Examples):
    """Row n is the nth that the run trains on. Only those of the latest few steps are held."""

    def __init__(
        self, origins: list[Tokenised], tokeniser: SamplingTokeniser, order: InTurn, steps: int, evaluated: Split | None
    ) -> None:
        """Rows that have the prompt of an `evaluated` row are dropped."""
        self._evaluated = evaluated
        self.origins = origins
        self.order = order
        self._tokeniser = tokeniser
        self._last_step = steps
        self._feeds: list[ShuffleBuffer] = []
        self._steps: dict[int, _Step] = {}

    @property
    def shares(self) -> list[float]:
        """Each source's share of the rows."""
        weights = [origin.source.weight for origin in self.origins]
        return [weight / sum(weights) for weight in weights]

    def open(self, step: int, stored: dict[str, Any], warn: Callable[[str], None], stack: ExitStack) -> None:
        """Begins to read, after this step. `stored` is what `cursors` gave for it."""
        for origin in self.origins:
            cursor = Cursor.model_validate(stored.get(origin.key, {}))
            self._feeds.append(ShuffleBuffer(origin, self._tokeniser, self.order.seed, cursor, self._evaluated, warn))
            stack.enter_context(closing(self._feeds[-1].buffers))
        self._hold(step, [])

    def read_to(self, step: int) -> None:
        """Makes sure of the rows up to this step's. By then the run is under way, so a fault in them is its failure."""
        for new in range(max(self._steps) + 1, min(step, self._last_step) + 1):
            places = np.array(self.order.rows_of(new)) * _GOLDEN % 1
            sources = np.searchsorted(np.cumsum(self.shares[:-1]), places, side="right")
            try:
                self._hold(new, [self._feeds[source].next_row() for source in sources])
            except InputError as error:
                raise RunError(str(error)) from error

    def _hold(self, step: int, rows: list[Example]) -> None:
        self._steps[step] = _Step(rows, {feed.origin.key: feed.cursor.model_copy() for feed in self._feeds})
        self._steps.pop(step - _STEPS_HELD, None)

    def cursors(self, step: int) -> dict[str, Any]:
        """Where each source is after this step, as JSON."""
        return {key: cursor.model_dump(mode="json") for key, cursor in self._steps[step].cursors.items()}

    def facts(self, step: int) -> dict[str, dict[str, Any]]:
        """Each source's counts after this step."""
        return {key: cursor.facts() for key, cursor in self._steps[step].cursors.items()}

    def seen(self, step: int) -> Seen:
        """Returns what all the buffers that were begun by this step have shown."""
        return reduce(or_, (cursor.seen for cursor in self._steps[step].cursors.values()))

    def __len__(self) -> int:
        return self._last_step * self.order.batch_size

    def at(self, index: int) -> Example:
        before, place = divmod(index, self.order.batch_size)
        return self._steps[before + 1].rows[place]
