"""Defines what a checkpoint keeps of a stream: where each source is, and what its rows have shown so far."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from pydantic import BaseModel

from ftcli.data.labels import labels_among


class Position(NamedTuple):
    """Says how far a pass over a source's files has come."""

    opened: int = 0  # the number of files that have been opened
    lanes: Sequence[Sequence[int]] = ()  # each open file's number, and the records that it has given


class Seen(BaseModel):
    """Holds the facts about the training rows that later commands need. `|` joins those of two sets of rows."""

    systems: list[str] = []  # up to two different system messages
    labels: list[str] | None = []  # the different answers; None once they are too many or too long for labels
    longest: int = 0  # the tokens of the longest sequence
    long_answer: int = 0  # the most, over the buffers, that 95% of a buffer's answers are within

    def __or__(self, other: "Seen") -> "Seen":
        labels = None
        if self.labels is not None and other.labels is not None:
            labels = labels_among(self.labels + other.labels)
        return Seen(
            systems=list(dict.fromkeys(self.systems + other.systems))[:2],
            labels=labels,
            longest=max(self.longest, other.longest),
            long_answer=max(self.long_answer, other.long_answer),
        )


class Cursor(BaseModel):
    """Says how far a streamed source has been read. Its fields are stored in checkpoints, under these names."""

    epoch: int = 0
    start: Position = Position()  # where the current buffer begins
    digest: str = ""  # of that buffer's records
    tokens: str = ""  # a digest of their tokens, for ranks to compare
    size: int = 0  # that buffer's rows
    taken: int = 0  # how many of those rows have been given out
    # These count all the buffers that have been begun, the whole of the current one included.
    buffers: int = 0
    read: int = 0
    truncated: int = 0
    dropped: dict[str, int] = {}
    seen: Seen = Seen()


def stream_counts(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns each source's counts for run.json, from a Dataset's `state_dict`."""
    return {
        key: {"epochs_begun": cursor.epoch + 1} | cursor.model_dump(include={"read", "truncated", "dropped"})
        for key, cursor in _cursors(state).items()
    }


def seen_in_stream(state: dict[str, Any]) -> Seen:
    """Returns what the buffers that were begun have shown, from a Dataset's `state_dict`."""
    return reduce(or_, (cursor.seen for cursor in _cursors(state).values()), Seen())


def _cursors(state: dict[str, Any]) -> dict[str, Cursor]:
    """Returns the cursors of the training sources, without those of grpo's spare prompts."""
    return {key: Cursor.model_validate(cursor) for key, cursor in state.items() if key.startswith("data.train")}
