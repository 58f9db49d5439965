"""Cuts examples into micro-batches, and lays each out as a prefix tree or as padded rows.

Sorted sequences are a depth-first walk of their trie. Emitting only what each adds beyond the prefix that it shares
with the one before gives every distinct prefix one token, and puts each token's subtree right after it:

    sequences    a b c      tokens     a b c d e
                 a b d      positions  0 1 2 2 1        token i sees token j  when  j <= i < ends[j]
                 a e        ends       5 4 3 4 5
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ftcli.data.example import SECOND_TEXT, Example, TokenSequence, one_by_one
from ftcli.data.images.ids import image_ids

T = TypeVar("T")
Indices = NDArray[np.int64]
_PASS_COST = 1 / 10  # of one more pass of padded rows, as a share of a full micro-batch's


class Distinct(NamedTuple):
    """The targets with each repeat left out. A target within a prefix that sequences share is scored only once."""

    source: Indices
    ids: Indices
    of_target: Indices  # which of these each target is


@dataclass(frozen=True)
class Targets:
    """The scored tokens, ordered by source. Making these is the only place where the next-token shift happens."""

    source: Indices  # the token whose output predicts it, as an index into the flattened input
    ids: Indices
    sequence: Indices  # counted over the batch's examples, in order
    weights: NDArray[np.float32]
    order: Indices  # where each is among the targets when those are listed sequence by sequence

    @cached_property
    def distinct(self) -> Distinct:
        """Each pair of a source and a token id, once."""
        _, first, of_target = np.unique(self.source << 32 | self.ids, return_index=True, return_inverse=True)
        return Distinct(self.source[first], self.ids[first], of_target)


class _UnmergedTargets(Targets):
    """Targets of which each repeat is scored again."""

    @cached_property
    def distinct(self) -> Distinct:
        return Distinct(self.source, self.ids, np.arange(len(self.ids)))


@dataclass(eq=False)
class SharedPrefix:
    """Tokens that several micro-batches go on from. See shared_prefix.py."""

    ids: NDArray[np.int32]
    caches: dict[object, Any] = field(default_factory=dict)  # by Scorer: its keys and values for them


@dataclass(frozen=True)
class Batch:
    """A micro-batch: the input of one forward pass, and the targets that are scored in it."""

    examples: Sequence[Example]  # the object that it was made from, by which an extension knows the micro-batch
    input_ids: Indices  # [rows, tokens]; a tree is one row
    mask: Indices  # [rows, tokens]; 0 at padding
    targets: Targets
    positions: Indices | None = None  # [tokens], for a tree
    ends: Indices | None = None  # [tokens], for a tree
    lasts: Indices | None = None  # [sequences], for a tree: each one's last token
    # [rows, tokens], for rows that skip repeats: for each place, the first place that has the same prefix
    first_occurrences: Indices | None = None
    token_types: Indices | None = None  # [rows, tokens], for an encoder that is given pairs: 1 in the second text
    prefix: SharedPrefix | None = None  # for a tree: the tokens before all of these, which have a separate pass
    ends_prefix: bool = False  # whether no later micro-batch continues from that prefix
    step_tokens: int = 0  # the tokens of the training step that it is part of; 0 if it is not trained on

    @property
    def is_tree(self) -> bool:
        return self.ends is not None

    def with_targets_apart(self) -> "Batch":
        """Returns the batch with repeated targets kept apart, for a score that also reads their sequences' columns."""
        old = self.targets
        return replace(self, targets=_UnmergedTargets(old.source, old.ids, old.sequence, old.weights, old.order))

    def token_counts(self) -> Indices:
        """Returns how many sequences have each token of the flattened input. Padding gets 0."""
        if self.ends is None or self.lasts is None:
            return self.mask.ravel()
        # A token of a tree is in every sequence that ends within its subtree.
        ended_before = np.concatenate([[0], np.cumsum(np.bincount(self.lasts, minlength=len(self.ends)))])
        counts: Indices = ended_before[self.ends] - ended_before[:-1]
        return counts

    @property
    def sequences(self) -> list[TokenSequence]:
        """The sequences of all its examples, in order."""
        return [sequence for example in self.examples for sequence in example.sequences]


def runs_of(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Yields runs of consecutive items whose sizes add up to at most `limit`. A larger item is a run by itself."""
    run: list[T] = []
    total = 0
    for item in items:
        if run and total + size(item) > limit:
            yield run
            run = []
            total = 0
        run.append(item)
        total += size(item)
    yield run


def rounded_up(count: int, steps: int, least: int) -> int:
    """Rounds a count up to one of `steps` even sizes in each doubling. Both `steps` and `least` are powers of two."""
    if count <= least:
        return least
    step = max(1, (1 << (count - 1).bit_length()) // (2 * steps))
    return -(-count // step) * step


def shared_prefix(a: NDArray[np.integer], b: NDArray[np.integer]) -> int:
    """Returns the length of the prefix that two sequences share."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def sort_key(sequence: TokenSequence) -> bytes:
    """Returns the key that sorts sequences by their tokens, so that those with a common prefix are neighbours."""
    return sequence.ids.astype(">u4").tobytes()


def _walk(sequences: Sequence[TokenSequence], previous: TokenSequence | None = None) -> Iterator[tuple[int, int]]:
    """Yields each sequence's index in sorted order, and how many tokens it shares with the sequence before."""
    for index in sorted(range(len(sequences)), key=lambda i: sort_key(sequences[i])):
        yield index, 0 if previous is None else shared_prefix(previous.ids, sequences[index].ids)
        previous = sequences[index]


def _inputs(examples: Sequence[Example], skips_last: bool) -> list[TokenSequence]:
    """Returns the part of each sequence that the model is given."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    if skips_last:
        return [TokenSequence(sequence.ids[:-1], sequence.weights[:-1]) for sequence in sequences]
    return sequences


def tree_batch(examples: Sequence[Example], shift: int = 1, skips_last: bool = False) -> Batch:
    """Lays the examples out as one row, in which each distinct prefix stands once. See Packer for the options."""
    sequences = _inputs(examples, skips_last)
    max_size = sum(map(len, sequences))
    ids, positions, ends = (np.empty(max_size, np.int64) for _ in range(3))
    paths: dict[int, Indices] = {}  # where each of a sequence's tokens is in the tree
    path = np.empty(0, np.int64)
    size = 0
    for index, shared in _walk(sequences):
        ends[path[shared:]] = size  # the walk leaves these subtrees for good
        new = np.arange(size, size + len(sequences[index]) - shared)
        ids[new] = sequences[index].ids[shared:]
        positions[new] = np.arange(shared, len(sequences[index]))
        paths[index] = path = np.concatenate([path[:shared], new])
        size += len(new)
    ends[path] = size
    targets = _targets(examples, [paths[index] for index in range(len(sequences))], shift)
    lasts = np.array([paths[index][-1] for index in range(len(sequences))])
    mask = np.ones((1, size), np.int64)
    return Batch(examples, ids[None, :size], mask, targets, positions[:size], ends[:size], lasts)


def unscored_tree(rows: Iterable[NDArray[np.int32]]) -> Batch:
    """Lays rows of token ids out as a prefix tree that has no targets."""
    return tree_batch([Example.of_prompt(ids) for ids in rows])


def padded_batch(examples: Sequence[Example], shift: int = 1, skips_last: bool = False) -> Batch:
    """Lays the examples out with a row for each sequence, padded on the right."""
    sequences = _inputs(examples, skips_last)
    width = max(map(len, sequences))
    ids, mask = np.zeros((2, len(sequences), width), np.int64)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence.ids
        mask[row, : len(sequence)] = 1
    targets = _targets(examples, list(np.arange(ids.size).reshape(ids.shape)), shift)
    starts = np.array([sequence.columns.get(SECOND_TEXT, width) for sequence in sequences])
    token_types = mask * (np.arange(width) >= starts[:, None])
    return Batch(examples, ids, mask, targets, token_types=token_types if token_types.any() else None)


def shared_batch(examples: Sequence[Example], shift: int = 1, skips_last: bool = False) -> Batch:
    """Lays the examples out as padded rows that know where they repeat a prefix. Targets use the first repeat."""
    batch = padded_batch(examples, shift, skips_last)
    sequences = _inputs(examples, skips_last)
    prefixes = np.arange(batch.input_ids.size).reshape(batch.input_ids.shape)
    before = 0
    for row, shared in _walk(sequences):
        prefixes[row, :shared] = prefixes[before, :shared]
        prefixes[row, len(sequences[row]) :] = prefixes[row, len(sequences[row]) - 1]
        before = row
    # The first place that has a number is then the one that holds its token, and never padding.
    _, firsts, numbers = np.unique(prefixes.ravel(), return_index=True, return_inverse=True)
    prefixes = firsts[numbers].reshape(prefixes.shape)
    return replace(batch, targets=_targets(examples, list(prefixes), shift), first_occurrences=prefixes)


def _targets(examples: Sequence[Example], paths: Sequence[Indices], shift: int) -> Targets:
    sequences = [sequence for example in examples for sequence in example.sequences]
    scored = [np.flatnonzero(sequence.weights[shift:]) + shift for sequence in sequences]
    source = np.concatenate([path[at - shift] for path, at in zip(paths, scored, strict=True)])
    ids = np.concatenate([sequence.ids[at] for sequence, at in zip(sequences, scored, strict=True)])
    weights = np.concatenate([sequence.weights[at] for sequence, at in zip(sequences, scored, strict=True)])
    owner = np.repeat(np.arange(len(sequences)), [len(at) for at in scored])
    order = np.argsort(source, kind="stable")
    return Targets(source[order], ids[order].astype(np.int64), owner[order], weights[order], order)


@dataclass(frozen=True)
class Packer:
    """Cuts examples into micro-batches within a budget of tokens, and assigns them to the ranks."""

    layout: Literal["tree", "rows"]
    budget: int  # tokens per micro-batch, padding included
    # Sequences share a forward pass only if their lengths give the same answer here; see `rope_group`.
    group: Callable[[int], Hashable] = lambda length: None
    shift: int = 1  # a token is predicted at the one before it; a head is read at the token itself
    carries_prefixes: bool = False  # from one micro-batch to the next; see shared_prefix.py
    pair_cost: float = 0.0  # of one token's attention to another, as a share of a token's other work
    pads: bool = True  # for rows: whether several may share a pass
    dedups_tokens: bool = False  # for rows: whether a batch says which of its places repeat a prefix
    evens_sizes: bool = False  # for trees: no small micro-batch is left over, so that few CUDA graphs serve them all
    # A sequence's last token predicts nothing. Left out, it needs no position, so a sequence may be one token longer
    # than the model's context. That is for scoring text: in training, a router's loss counts that token too.
    skips_last: bool = False

    @classmethod
    def using(cls, optimizations: Collection[str], budget: int, **settings: Any) -> "Packer":
        """Returns the Packer whose batches suit a model that has these optimizations switched on."""
        if "prefix_tree" in optimizations:
            carries = "carried_prefix" in optimizations
            evens = "training_graphs" in optimizations
            return cls("tree", budget, carries_prefixes=carries, evens_sizes=evens, **settings)
        pads = "padding" in optimizations
        return cls("rows", budget, pads=pads, dedups_tokens="token_dedup" in optimizations, **settings)

    @property
    def name(self) -> str:
        """The layout as run.json names it: tree, shared, padded or single."""
        if self.layout == "tree":
            return "tree"
        if self.dedups_tokens:
            return "shared"
        return "padded" if self.pads else "single"

    def batch(self, examples: Sequence[Example]) -> Batch:
        """Lays one micro-batch's examples out for the model."""
        lay_out = {"tree": tree_batch, "shared": shared_batch}.get(self.name, padded_batch)
        return lay_out(examples, self.shift, self.skips_last)

    def separates(self, example: Example) -> bool:
        """Returns whether `cut` may put the example's sequences in different micro-batches."""
        return not self.pads or len(set(map(self._group_of, example.sequences))) > 1

    def _group_of(self, sequence: TokenSequence) -> Hashable:
        return self.group(len(sequence) - self.skips_last)

    def assign(self, examples: Sequence[Example], ranks: int) -> list[list[list[Example]]]:
        """Returns each rank's micro-batches. The ranks get about equal work, and shared prefixes stay together."""
        ordered = sorted(examples, key=_first_key)
        after = [None, *ordered[:-1]] if self.layout == "tree" else [None] * len(ordered)
        costs = np.array([self._cost(example, before) for example, before in zip(ordered, after, strict=True)])
        # An example goes to the rank in whose share of the total cost its midpoint lies.
        owners = np.minimum((np.cumsum(costs) - costs / 2) * ranks // costs.sum(), ranks - 1)
        return [self.cut([ordered[i] for i in np.flatnonzero(owners == rank)]) for rank in range(ranks)]

    def _cost(self, example: Example, after: Example | None) -> float:
        added = _new_positions(example, after)
        return sum(stop - start + self.pair_cost * (stop**2 - start**2) / 2 for start, stop in added)

    def cut(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Returns micro-batches within the budget. An Example stays whole unless its sequences cannot share a pass."""
        if not self.pads:
            return [[example] for example in one_by_one(examples)]
        groups: dict[Hashable, list[Example]] = defaultdict(list)
        for example in examples:
            parts: dict[Hashable, list[TokenSequence]] = defaultdict(list)
            for sequence in example.sequences:
                parts[self._group_of(sequence)].append(sequence)
            for key, part in parts.items():
                groups[key].append(Example(example.source, tuple(part)))
        cut = self._cut_trees if self.layout == "tree" else self._cut_rows
        return [micro for members in groups.values() for micro in cut(members)]

    def _cut_trees(self, examples: list[Example]) -> Iterable[list[Example]]:
        """Returns micro-batches for trees. Sorting the examples first keeps shared prefixes together."""
        ordered = sorted(examples, key=_first_key)
        fullest = list(_fill_trees(ordered, self.budget))
        count = len(fullest)
        if self.evens_sizes and count > 1:
            for quarters in (3, 2, 1):  # of a micro-batch, which they would lose together
                evener = list(_fill_trees(ordered, self.budget - quarters * self.budget // (4 * count)))
                if len(evener) == count:
                    return evener
        return fullest

    def _cut_rows(self, examples: list[Example]) -> Iterable[list[Example]]:
        """Returns micro-batches for rows, longest first. They cost the least, counting the padding and each pass."""
        ordered = sorted(examples, key=_width, reverse=True)
        rows_before = np.cumsum([0, *(len(example.sequences) for example in ordered)])
        costs = np.zeros(len(ordered) + 1)  # of all the examples from each index on
        stops = [0] * len(ordered)  # of the first micro-batch of those
        for start in reversed(range(len(ordered))):
            width = _width(ordered[start])
            furthest = np.searchsorted(rows_before, rows_before[start] + self.budget // width, side="right") - 1
            candidates = np.arange(max(start + 1, furthest), start, -1)
            totals = width * (rows_before[candidates] - rows_before[start]) + costs[candidates]
            stops[start] = int(candidates[totals.argmin()])
            costs[start] = totals.min() + _PASS_COST * self.budget
        micros = []
        start = 0
        while start < len(ordered):
            micros.append(ordered[start : stops[start]])
            start = stops[start]
        return micros


def _fill_trees(ordered: list[Example], budget: int) -> Iterator[list[Example]]:
    """Yields runs of the examples whose trees have at most `budget` tokens."""
    micro: list[Example] = []
    size = 0  # exact if each example has one sequence, and otherwise an upper bound
    for example in ordered:
        cost = _tree_size(example, after=micro[-1] if micro else None)
        if micro and size + cost > budget:
            yield micro
            micro = []
            size = 0
            cost = _tree_size(example)
        micro.append(example)
        size += cost
    yield micro


def _first_key(example: Example) -> tuple[list[int], bytes]:
    """Returns the key that examples are sorted by. Rows about one image come together, whatever their text."""
    return image_ids(example.sequences[0].ids)[:1], min(map(sort_key, example.sequences))


def _new_positions(example: Example, after: Example | None) -> Iterator[tuple[int, int]]:
    """Yields the start and stop of the positions that each sequence adds to a tree that ends with `after`."""
    previous = min(after.sequences, key=sort_key) if after else None
    return ((shared, len(example.sequences[index])) for index, shared in _walk(example.sequences, previous))


def _tree_size(example: Example, after: Example | None = None) -> int:
    return sum(stop - start for start, stop in _new_positions(example, after))


def _width(example: Example) -> int:
    return max(map(len, example.sequences))
