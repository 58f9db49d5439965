"""The rows of each step, from the streamed sources. Every rank reads them all, so their number changes nothing."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.cache.order import InTurn
from ftcli.data.cache.splits import Split
from ftcli.data.cache.tokenising import Tokenised
from ftcli.data.example import Example, Examples
from ftcli.data.stream.feed import Cursor, Feed
from ftcli.data.stream.sample import SamplingTokeniser
from ftcli.data.stream.seen import Seen
from ftcli.errors import InputError, RunError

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
        self._feeds: list[Feed] = []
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
            self._feeds.append(Feed(origin, self._tokeniser, self.order.seed, cursor, self._evaluated, warn))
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
