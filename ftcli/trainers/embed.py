"""The loss of embed, InfoNCE. With s(p) the cosine of a row's query and a passage, over the temperature:

    loss = -log(exp s(positive) / (exp s(positive) + sum of exp s(negative)))

A row's loss is the mean over its positives, and the step's is the mean over its rows. The negatives are all the step's
passages, but for those that any row gives to this query as a positive, and the query's text itself. Each Matryoshka
size adds the same loss on the vectors' first dimensions.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ftcli.data.example import Example, TokenSequence
from ftcli.forward.transfer import on_device
from ftcli.trainers.heads import cached_term
from ftcli.training.trainer import Measure, Term

_PAIRS_AT_ONCE = 1 << 24  # of a query and a passage


class Search:
    """The distinct texts of some rows, and which of them answer which. A text is known by its index in `texts`."""

    def __init__(self, rows: Sequence[Example], corpus: Sequence[Example] = ()) -> None:
        """Reads rows of a query and its passages. `corpus` has further passages, which answer no query."""
        self.texts: list[Example] = []
        self.queries: list[int] = []  # of each row
        self.positives: list[list[int]] = []  # of each row, as places in `passages`
        self.passages: list[int] = []
        self.relevance = defaultdict[int, dict[int, float]](dict)  # by a query's id, and then by a passage's place
        self._indices: dict[bytes, int] = {}
        self._places: dict[int, int] = {}  # by index
        self._places_by_id: dict[int, int] = {}
        self._query_ids = [row.sequences[0].columns["query_id"] for row in rows]
        for row, query_id in zip(rows, self._query_ids, strict=True):
            query, *passages = row.sequences
            self.queries.append(self._index(row.source, query))
            grades = [(self._place(row.source, passage), passage.columns["relevance"]) for passage in passages]
            positives = {place: grade for place, grade in grades if grade}
            self.positives.append(list(positives))
            self.relevance[query_id] |= positives
        for passage in corpus:
            self._place(passage.source, passage.sequences[0])
        self._positives_of_query = defaultdict[int, set[int]](set)
        for index, places in zip(self.queries, self.positives, strict=True):
            self._positives_of_query[index].update(places)

    def _index(self, source: str, text: TokenSequence) -> int:
        key = text.ids.tobytes() + text.weights.tobytes()
        if key not in self._indices:
            self._indices[key] = len(self.texts)
            self.texts.append(Example(source, (text,)))
        return self._indices[key]

    def _place(self, source: str, passage: TokenSequence) -> int:
        index = self._index(source, passage)
        if index not in self._places:
            self._places[index] = len(self.passages)
            self.passages.append(index)
        self._places_by_id[passage.columns["passage_id"]] = self._places[index]
        return self._places[index]

    def itself(self, row: int) -> set[int]:
        """Returns the places of the passages that are the text of this row's query."""
        places = (self._places.get(self.queries[row]), self._places_by_id.get(self._query_ids[row]))
        return {place for place in places if place is not None}

    def not_negatives(self, row: int) -> set[int]:
        """Returns the places of the passages that are no negative of this row's query."""
        return self._positives_of_query[self.queries[row]] | self.itself(row)

    def parts(self) -> Iterator[range]:
        """Yields the rows in ranges that are short enough to compare with every passage at once."""
        size = max(1, _PAIRS_AT_ONCE // len(self.passages))
        for start in range(0, len(self.queries), size):
            yield range(len(self.queries))[start : start + size]

    def cosines(self, vectors: Tensor, rows: Sequence[int]) -> Tensor:
        """Returns the cosine of these rows' queries with every passage, [rows, passages]."""
        queries = on_device([self.queries[row] for row in rows], vectors.device)
        passages = on_device(self.passages, vectors.device)
        return F.normalize(vectors[queries], dim=1) @ F.normalize(vectors[passages], dim=1).T


@dataclass(frozen=True)
class InfoNce:
    """The loss of embed."""

    temperature: float
    matryoshka: Sequence[int]
    device: torch.device

    def row_losses(self, search: Search, vectors: Tensor, rows: range) -> Tensor:
        """Returns the loss of each of these rows. `vectors` has one for each of the search's texts."""
        is_negative = np.ones((len(rows), len(search.passages)), bool)
        shares = np.zeros(is_negative.shape, np.float32)  # of each positive in its row's loss
        for line, row in enumerate(rows):
            is_negative[line, list(search.not_negatives(row))] = False
            shares[line, search.positives[row]] = 1 / len(search.positives[row])
        negatives, weights = (on_device(table, vectors.device) for table in (is_negative, shares))

        losses = vectors.new_zeros(len(rows))
        for size in sorted({*self.matryoshka, vectors.shape[1]}):
            logits = search.cosines(vectors[:, :size], rows) / self.temperature
            # The filler is finite, so that a query with no negative gets a gradient of 0 and not NaN.
            of_negatives = logits.where(negatives, -1e30).logsumexp(1, keepdim=True)
            losses = losses + (weights * F.softplus(of_negatives - logits)).sum(1)
        return losses

    def term(self, model: Measure, rows: list[Example]) -> Term:
        """Returns the term of a step's rows, with its gradient cached."""
        search = Search(rows)
        vectors = on_device(model.totals(search.texts), self.device).requires_grad_()
        loss = 0.0
        for part in search.parts():
            of_part = self.row_losses(search, vectors, part).sum()
            of_part.backward()
            loss += of_part.item()
        assert vectors.grad is not None
        return cached_term(search.texts, vectors.grad, loss, len(rows))
