"""Plans how a layer that must see whole sequences, such as a recurrent one, runs on a prefix tree.

A path is the tokens from a root to one token. Paths of about one length make one call of the layer, as rows that are
padded on the right. Where many paths begin alike, that trunk is a separate call, and they go on from its state:

    paths   a b c d e f       call 0, a trunk    a b c d
            a b c d g h i     call 1, after 0    g h i
            x y z                                e f f
                              call 2             x y z
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ftcli.data.packing import Indices, shared_prefix

CALL_COST = {"cpu": 48, "cuda": 1024, "mps": 256}  # one more call takes about as long as this many tokens
_LEAST_AFTER_A_TRUNK = 2  # a layer takes one token after a state for decoding, which has no backward pass


@dataclass(frozen=True)
class Call:
    """One call of the layer."""

    tokens: Indices  # [rows, length]: each place's token in the tree. Padding repeats a row's last token
    after: int | None  # the call whose final state every row starts from
    paths: Sequence[int] = ()  # the path that ends in each row; none for a trunk


def path_to(token: int, ends: Indices) -> Indices:
    """Returns the indices of a token's ancestors in the tree, and then of the token."""
    return np.flatnonzero(ends[: token + 1] > token)


def leaves(ends: Indices) -> Indices:
    """Returns the indices of the tree's tokens that nothing follows."""
    return np.flatnonzero(ends == np.arange(1, len(ends) + 1))


def plan_calls(paths: Sequence[Indices], call_cost: int, trunks: bool, padding: bool = True) -> list[Call]:
    """Returns the calls of a layer that compute these paths. Each trunk comes before the calls that go on from it.

    One more call is made wherever it saves more than `call_cost` tokens. Without `padding`, only paths of equal
    length share a call, so that its final state is that of each path.
    """
    calls: list[Call] = []
    branches: dict[tuple[int | None, int], list[int]] = defaultdict(list)  # by their trunk, and where that ends
    in_tree_order = sorted(range(len(paths)), key=lambda index: paths[index][-1])
    waiting: list[tuple[list[int], int | None, int]] = [(in_tree_order, None, 0)]
    while waiting:
        members, after, start = waiting.pop()
        first = paths[members[0]]
        common = shared_prefix(first, paths[members[-1]])
        stop = min(common, min(len(paths[index]) for index in members) - _LEAST_AFTER_A_TRUNK)
        if trunks and stop - start >= _LEAST_AFTER_A_TRUNK and (len(members) - 1) * (stop - start) > call_cost:
            calls.append(Call(first[None, start:stop], after))
            after = len(calls) - 1
            start = stop
        for next_token, group in groupby(members, key=lambda index: paths[index][common : common + 1].tolist()):
            alike = list(group)
            if len(alike) > 1 and next_token:
                waiting.append((alike, after, start))
            else:
                branches[after, start] += alike
    for (after, start), members in branches.items():
        for rows in _by_length(members, paths, call_cost if padding else 0):
            calls.append(Call(_padded([paths[index][start:] for index in rows]), after, rows))
    return calls


def _by_length(members: list[int], paths: Sequence[Indices], max_padding: int) -> Iterator[list[int]]:
    """Yields groups of paths, longest first. A group ends where padding the rest to its width would cost too much."""
    ordered = sorted(members, key=lambda index: -len(paths[index]))
    group = ordered[:1]
    for place, index in enumerate(ordered[1:], 1):
        if (len(paths[group[0]]) - len(paths[index])) * (len(ordered) - place) > max_padding:
            yield group
            group = []
        group.append(index)
    yield group


def _padded(rows: Sequence[Indices]) -> Indices:
    width = max(map(len, rows))
    return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])
