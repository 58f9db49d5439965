"""Gives each step its examples from sources that are tokenised while the run trains.

Every rank reads all of the stream, so the number of ranks changes nothing.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from ftcli.data.cache import findings
from ftcli.data.cache.blocks import EVALUATED
from ftcli.data.cache.splits import Share, Split
from ftcli.data.cache.store import Store
from ftcli.data.cache.tokenising import Tokenised, bad_rows
from ftcli.data.dataset import Dataset
from ftcli.data.example import Example
from ftcli.data.labels import labels_among
from ftcli.data.stream_reader import Buffer, LikeTheSample, SamplingTokeniser, shuffled
from ftcli.data.stream_state import Cursor, Seen
from ftcli.data.workers import Prefetcher
from ftcli.errors import InputError, RunError, SharedError

_GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples are spread as evenly as any can be
T = TypeVar("T")


class StreamedSources(NamedTuple):
    """A run's streamed sources, before any of them is read."""

    origins: list[Tokenised]  # each with only its first rows
    tokeniser: SamplingTokeniser
    evaluated: Split | None  # a row that has the prompt of one of these is dropped

    @property
    def shares(self) -> list[float]:
        """Returns each source's share of the rows."""
        weights = [origin.source.weight for origin in self.origins]
        return [weight / sum(weights) for weight in weights]


class ShuffleBuffer:
    """Gives out each buffer's rows in a shuffled order, while another process makes the next buffer."""

    def __init__(
        self,
        origin: Tokenised,
        sources: StreamedSources,
        seed: int | None,
        cursor: Cursor,
        warn: Callable[[str], None],
    ) -> None:
        tokeniser = sources.tokeniser
        self.origin = origin
        self.cursor = cursor
        self._sources = sources
        self._seed = seed
        self._warn = warn
        self._warned = set(_warnings(self._split(origin.store)))  # the first rows' warnings were given before step 1
        self._rows: Split | None = None
        self._order: list[int] = []
        check = LikeTheSample(list(origin.store.summary.shapes), tokeniser.merger.options.overflow)
        reader = tokeniser.reader(origin.source, origin.found, check)
        self.prefetcher = Prefetcher(partial(reader.endless, seed, cursor.epoch, cursor.start))

    def next_row(self) -> Example:
        """Returns the source's next row. It waits for the next buffer if this one is used up."""
        epoch = self.cursor.epoch
        while self._rows is None or self.cursor.taken == len(self._rows):
            if self.cursor.epoch > epoch + 1:
                raise InputError(f"A whole pass over {self.origin.name} gave no row.\n  Restore its files, and resume.")
            self._begin(self.prefetcher.take())
        self.cursor.taken += 1
        return self._rows[self._order[self.cursor.taken - 1]]

    def _begin(self, buffer: Buffer) -> None:
        """Makes `buffer` the current one."""
        store = Store(buffer.block, self.origin.store.names)
        rows = self._split(store)
        if store.summary.bad and not self._sources.tokeniser.skip_bad_rows:
            raise bad_rows(store.summary, whole=False)
        if self._sources.evaluated is not None:
            rows = rows.without(rows.overlap(self._sources.evaluated), EVALUATED)
        # A resumed run's first buffer is the one that it stopped in, which the cursor has already counted.
        is_resumed = self._rows is None and self.cursor.buffers > 0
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
        """Moves the cursor to the start of a new buffer, and adds its rows to the counts."""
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
            if kind not in self._warned:
                self._warned.add(kind)
                self._warn(f"Further on in {self.origin.name}: {text}")


def _seen_in(rows: Split) -> Seen:
    """Returns the facts of one buffer's rows."""
    if not len(rows):
        return Seen()
    return Seen(
        systems=rows.systems,
        labels=labels_among(rows.origins[0].store.summary.answers),
        longest=int(rows.used_column("longest").max()),
        long_answer=findings.long_answer(rows),
    )


def _warnings(rows: Split) -> dict[str, str]:
    """Returns the warnings about a buffer's rows, by their kind. Each kind is given only once in a run."""
    return {text: text for text in rows.origins[0].store.summary.warnings} | findings.losses_by_kind(rows)


class _Ranks(Protocol):
    """The processes that each read the stream. See engines/ranks.py."""

    def together(self, work: Callable[[], T]) -> T: ...

    def gather(self, value: T) -> list[T]: ...


class _Batch(NamedTuple):
    examples: list[Example]
    cursors: dict[str, Cursor]  # after these examples, by the source's key


@dataclass
class StreamingDataset(Dataset):
    """Mixes the streamed sources into batches, and holds only the latest few. Row n is the nth that it has given."""

    sources: StreamedSources
    batch_size: int
    seed: int | None
    last_step: int  # later steps have no examples
    ranks: _Ranks
    warn: Callable[[str], None]
    closing: ExitStack  # ends the processes that tokenise
    steps_per_batch: int = 1
    batches_held: int = 3  # the last that was trained, the current one and the next
    _buffers: list[ShuffleBuffer] = field(default_factory=list)
    _batches: dict[int, _Batch] = field(default_factory=dict)

    def examples(self, step: int) -> list[Example]:
        if step > self.last_step:
            return []
        wanted = self._batch_number(step)
        for number in range(max(self._batches) + 1, wanted + 1):
            self._hold(number, self.ranks.together(partial(self._read, number)))
            # Each rank reads its own copy of the files. The cursors have a digest of the tokens that they gave.
            states = self.ranks.gather(self._state_after(number))
            if any(state != states[0] for state in states):
                fix = "Give every node the same files. If the chat template writes the date, just resume."
                raise SharedError(f"Step {step}: the ranks made different tokens of the stream.\n  {fix}")
        return self._batches[wanted].examples

    def state_dict(self, step: int) -> dict[str, Any]:
        return self._state_after(self._batch_number(step))

    def load_state_dict(self, step: int, state: dict[str, Any]) -> None:
        """Starts a process for each source, which begins to tokenise where `state` says. Earlier processes end."""
        for source in self._buffers:
            source.prefetcher.close()
        self._buffers.clear()
        self._batches.clear()
        for origin in self.sources.origins:
            cursor = Cursor.model_validate(state.get(origin.key, {}))
            source = ShuffleBuffer(origin, self.sources, self.seed, cursor, self.warn)
            self.closing.callback(source.prefetcher.close)
            self._buffers.append(source)
        self._hold(self._batch_number(step), [])

    def _batch_number(self, step: int) -> int:
        return math.ceil(step / self.steps_per_batch)

    def _read(self, number: int) -> list[Example]:
        """Returns the examples of the next batch, which has this number."""
        rows = range((number - 1) * self.batch_size, number * self.batch_size)
        # Each row's number decides its source, so the shares hold closely over any stretch, with no random state.
        boundaries = np.cumsum(self.sources.shares[:-1])
        chosen = np.searchsorted(boundaries, np.array(rows) * _GOLDEN % 1, side="right")
        try:
            return [replace(self._buffers[index].next_row(), row=row) for index, row in zip(chosen, rows, strict=True)]
        except InputError as error:  # the run is under way by now, so a fault in its rows is its failure
            raise RunError(str(error)) from error

    def _hold(self, number: int, examples: list[Example]) -> None:
        cursors = {source.origin.key: source.cursor.model_copy() for source in self._buffers}
        self._batches[number] = _Batch(examples, cursors)
        self._batches.pop(number - self.batches_held, None)

    def _state_after(self, number: int) -> dict[str, Any]:
        return {key: cursor.model_dump(mode="json") for key, cursor in self._batches[number].cursors.items()}
