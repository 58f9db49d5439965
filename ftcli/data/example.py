"""Defines the Example, the one data type that trainers see. Nothing is padded, so no token id ever means padding."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftcli.data.images.ids import image_ids, whole_images

SECOND_TEXT = "second_text"  # the column that says where the second text of a pair begins, if the model is told that
ROUTES = "routes"  # the column with the experts that the sampler gave each token to, [tokens, layers, chosen]
UNKNOWN_ROUTE = -1


@dataclass(frozen=True)
class TokenSequence:
    """One row of tokens, each with its weight in the loss. A token whose weight is not 0 is a target.

    For a model that writes no text, the weights pool instead: the sequence's output is its tokens' weighted sum.
    """

    ids: NDArray[np.int32]  # those of an image are negative; see images/ids.py
    weights: NDArray[np.float32]  # weights[i] is the loss weight of predicting ids[i]; weights[0] is 0
    columns: Mapping[str, Any] = field(default_factory=dict)  # numbers, or arrays with one for each target

    @classmethod
    def of(cls, ids: Sequence[int], weights: list[float]) -> "TokenSequence":
        """Makes a sequence from plain lists."""
        return cls(np.array(ids, np.int32), np.array(weights, np.float32))

    def having(self, **columns: Any) -> "TokenSequence":
        """Returns a copy with these columns added."""
        return TokenSequence(self.ids, self.weights, {**self.columns, **columns})

    @classmethod
    def read_at_end(cls, ids: ArrayLike, **columns: Any) -> "TokenSequence":
        """Makes a sequence whose output is that of its last token."""
        tokens = np.asarray(ids, np.int32)
        weights = np.zeros(len(tokens), np.float32)
        weights[-1:] = 1
        return cls(tokens, weights, columns)

    def cut(self, cap: int | None) -> "TokenSequence":
        """Returns at most the first `cap` tokens, without the columns. An image that would be split is left out."""
        length = whole_images(self.ids, cap)
        return TokenSequence(self.ids[:length], self.weights[:length])

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def targets(self) -> int:
        """Returns the number of its tokens that are targets."""
        return int(np.count_nonzero(self.weights))


class PromptRecord(NamedTuple):
    """What rewards and tools need to know of a prompt's record, besides its tokens."""

    messages: list[dict[str, str]]
    listed: bool  # whether the record has its prompt as a list of messages
    answer: str | None
    columns: dict[str, Any]
    conversation: Any = None  # an agent's whole Conversation, as JSON; see `conversation_of`

    @classmethod
    def from_json(cls, text: bytes) -> "PromptRecord":
        """Reads a record as the token cache stores it."""
        return cls(**json.loads(text))


@dataclass(frozen=True)
class Example:
    """One record's sequences: usually one, two for a pair, or one for each turn that does not continue the last."""

    source: str
    sequences: tuple[TokenSequence, ...]
    record: PromptRecord | None = None  # only a prompt to sample from has one
    row: int = 0  # its number in the Dataset that gave it, which goes into its samples' seeds

    @classmethod
    def of_prompt(cls, ids: ArrayLike, source: str = "") -> "Example":
        """Makes an Example of one sequence that has no targets."""
        prompt = np.asarray(ids, np.int32)
        return cls(source, (TokenSequence(prompt, np.zeros(len(prompt), np.float32)),))

    @property
    def tokens(self) -> int:
        """Returns the number of tokens in all its sequences."""
        return sum(map(len, self.sequences))

    @property
    def image_ids(self) -> list[int]:
        """Returns the ids of its distinct images, in the order that they first appear."""
        return list(dict.fromkeys(image for sequence in self.sequences for image in image_ids(sequence.ids)))


def one_by_one(examples: Iterable[Example]) -> list[Example]:
    """Returns an Example for each sequence, so that a micro-batch need not hold all of a record's."""
    return [Example(example.source, (sequence,)) for example in examples for sequence in example.sequences]


def numbered(examples: Sequence[Example], rows: Iterable[int]) -> list[Example]:
    """Returns the examples at these indices, each with its index as its `row`."""
    return [replace(examples[row], row=row) for row in rows]


class Examples(Sequence[Example]):
    """A sequence that makes each Example when it is asked for. A subclass implements `at` and `__len__`."""

    @abstractmethod
    def at(self, index: int) -> Example:
        """Makes the Example at an index that is within range and not negative."""

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        rows = range(len(self))
        if isinstance(index, slice):
            return [self.at(row) for row in rows[index]]
        return self.at(rows[index])
