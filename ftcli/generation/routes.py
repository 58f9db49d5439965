"""This module keeps the experts that a mixture's routers chose while sampling, so that training can choose the same.

A sample's routes have a row for each token of its prompt and of itself. A token that the sampler did not compute for
this sample, because its keys and values were there already, has UNKNOWN. Another sample with that prefix has its route.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ftcli.data.example import ROUTES, UNKNOWN_ROUTE, Example, TokenSequence
from ftcli.data.packing import Indices, shared_prefix, sort_key
from ftcli.errors import RunError
from ftcli.forward.context import ForwardContext
from ftcli.forward.transfer import Download
from ftcli.generation.types import Routes


class Computed(NamedTuple):
    """Says which of a pass's tokens belong to a sample."""

    sample: int
    position: int  # of the first of them, counted from the prompt's start
    tokens: Indices | Sequence[int]  # their places in the pass


def routes_of_pass(context: ForwardContext | None) -> Tensor | None:
    """Returns the experts of each token of the pass, [tokens, layers, chosen], or None if they are not recorded."""
    if context is None or not context.chosen_experts:
        return None
    return torch.stack(list(context.chosen_experts.values()), 1).to(torch.int16)


class RouteLog:
    """This collects each sample's routes from the passes that compute its tokens, without waiting for the device."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[tuple[Computed, Download]]] = defaultdict(list)

    def add(self, routes: Tensor | None, computed: Iterable[Computed]) -> None:
        """Notes one pass. It does nothing if the pass has no routes."""
        if routes is not None:
            download = Download(routes)
            for piece in computed:
                self._pieces[piece.sample].append((piece, download))

    def take(self, sample: int, length: int) -> Routes | None:
        """Returns the routes of a complete sample, which has `length` tokens with its prompt, and forgets them."""
        pieces = self._pieces.pop(sample, None)
        if not pieces:
            return None
        routes = np.full((length, *pieces[0][1].wait().shape[1:]), UNKNOWN_ROUTE, np.int16)
        for (_, position, tokens), download in pieces:
            wanted = tokens[: max(0, length - 1 - position)]  # a row may have gone on past its last token
            routes[position : position + len(wanted)] = download.wait().numpy()[wanted]
        return routes


def fill_routes(routes: Routes, known: Routes) -> None:
    """Copies the routes that `known` has over the start of `routes`."""
    np.copyto(routes[: len(known)], known, where=known != UNKNOWN_ROUTE)


def share_routes(examples: Sequence[Example]) -> None:
    """Gives each prefix the same routes in all the sequences that have it, in place.

    The prefix tree computes a prefix once. So without this, the result would depend on which sequences share a pass.
    """

    def copy(source: TokenSequence, target: TokenSequence) -> None:
        fill_routes(target.columns[ROUTES], source.columns[ROUTES][: shared_prefix(source.ids, target.ids)])

    ordered = sorted((sequence for example in examples for sequence in example.sequences), key=sort_key)
    if not all(ROUTES in sequence.columns for sequence in ordered):
        raise RunError(
            "trainer.replay_routing: this model cannot use ftcli's sampler, which records routes.\n  Remove the key."
        )
    for source, target in [*pairwise(ordered), *pairwise(reversed(ordered))]:
        copy(source, target)
