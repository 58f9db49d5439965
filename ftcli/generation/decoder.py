"""Gives a model's logits for one token after another. Each prompt is computed and cached once for its whole group.

Rows come and go: one that has finished makes way for a waiting prompt's. On a GPU a step is rounded up to one of a few
sizes, so that it can be replayed as a CUDA graph. The rows that this adds compute nothing of use.

A row can also be paused between the turns of a conversation. It keeps its keys and values, and is extended later.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.branches import path_to
from ftcli.data.packing import SharedPrefix, rounded_up, shared_prefix, unscored_tree
from ftcli.data.shared_prefix import without_prefix
from ftcli.forward.context import RecurrentStates
from ftcli.forward.cuda_graphs import StepGraphs
from ftcli.forward.head.logits import chunked_head
from ftcli.forward.prefix_cache import PrefixCache
from ftcli.forward.scorer import Scorer
from ftcli.forward.transfer import on_device
from ftcli.generation.cache_append import Appended, CacheAppend
from ftcli.generation.kv_cache import CacheStep, Capacity, KeyValueCache, Rows, StepSize
from ftcli.generation.routes import Computed, RouteLog, routes_of_pass
from ftcli.model.structure import body_of

Ids = NDArray[np.int32]
SMALLEST_STEP = StepSize(rows=8, prompt_tokens=256, row_tokens=256)  # the others are these times powers of two


@dataclass
class _Row:
    sample: int  # the caller's number for it
    cell: int
    prompt_length: int
    row_length: int = 0
    shift: int = 0  # see ForwardContext.position_shift


class Resumed(NamedTuple):
    """A paused row's next turn."""

    paused: int  # the sample that it was paused as
    sample: int  # and that it goes on as
    ids: Ids  # the turn's whole prompt
    kept: int  # how many of them the row has computed already; at least the last is new


class Decoder:
    """Rows of tokens that continue some prompts. Use it only within a function that is given to the Scorer."""

    def __init__(self, scorer: Scorer, capacity: Capacity, known: PrefixCache | None = None) -> None:
        """Allocates the rows. Prompts that begin as `known` does are computed only from where they differ."""
        self.scorer = scorer
        self.known = known
        self.computed_tokens = 0
        self.states = RecurrentStates([])
        self.routes = RouteLog()
        self._is_static = "cuda_graphs" in scorer.optimizations or "compiled_decoding" in scorer.optimizations
        self.cache = KeyValueCache(capacity, scorer.device)
        self._rows: dict[int, _Row] = {}  # by their places in the cache
        self._paused: dict[int, _Row] = {}  # likewise
        self._latest: list[int] = []  # the places of those whose logits were given last
        self._ids = torch.zeros(0, dtype=torch.int64, device=scorer.device)  # the token that each row was fed
        self._shifts: Tensor | None = None  # for each row; only if prompts move later tokens' positions
        self.resize(capacity)

    def resize(self, capacity: Capacity) -> None:
        """Changes the cache's capacity. While any row is in use, no size may shrink, and the group's may not change."""
        if self._is_static:  # a size of 1 would be compiled for separately
            capacity = Capacity(*(max(2, size) for size in capacity))
        self._graphs = StepGraphs()  # the recorded steps point at the old tensors
        self.cache.resize(capacity)
        self._ids = F.pad(self._ids, (0, capacity.rows - len(self._ids)))
        if self._shifts is not None:
            self._shifts = torch.zeros_like(self._ids)
        sizes = [capacity.rows] * 3 + [capacity.prompts * capacity.group]
        self._where = Rows(*(self._ids.new_zeros(size) for size in sizes))

    def __len__(self) -> int:
        """Returns how many rows are still generating."""
        return len(self._rows)

    @property
    def free_rows(self) -> int:
        return self.cache.capacity.rows - len(self._rows) - len(self._paused)

    @property
    def paused(self) -> list[int]:
        """The samples whose rows are paused."""
        return [row.sample for row in self._paused.values()]

    def free_places(self) -> list[int]:
        """Returns the cache's places for prompts that no row uses."""
        taken = {row.cell // self.cache.capacity.group for row in (self._rows | self._paused).values()}
        return [place for place in range(self.cache.capacity.prompts) if place not in taken]

    def admit(self, prompts: Sequence[Ids], samples: Sequence[Sequence[int]]) -> Tensor:
        """Starts a row for each of each prompt's samples. Returns their first logits, [rows, vocabulary].

        A model with token mixers takes prompts only once.
        """
        places = self.free_places()[: len(prompts)]
        free = iter(sorted(set(range(self.cache.capacity.rows)) - self._rows.keys() - self._paused.keys()))
        self._latest = []
        for ids, place, group in zip(prompts, places, samples, strict=True):
            for member, sample in enumerate(group):
                index = next(free)
                self._latest.append(index)
                self._rows[index] = _Row(sample, place * self.cache.capacity.group + member, len(ids))
        self.states = RecurrentStates([prompt for prompt, group in enumerate(samples) for _ in group])
        logits, position_shift = self._prefill(prompts, places, samples)
        if position_shift:
            self._shifts = torch.zeros_like(self._ids) if self._shifts is None else self._shifts
            shifts = list(map(position_shift, prompts))
            for index, prompt in zip(self._latest, self.states.prompt_of_row, strict=True):
                self._rows[index].shift = shifts[prompt]
        return logits[on_device(self.states.prompt_of_row, self.scorer.device)]

    def _prefill(
        self, prompts: Sequence[Ids], places: list[int], samples: Sequence[Sequence[int]]
    ) -> tuple[Tensor, Callable[[Any], int] | None]:
        """Computes the prompts as a tree into these places. Returns their last logits, and any `position_shift`."""
        tree = unscored_tree(prompts)
        assert tree.ends is not None and tree.lasts is not None
        lasts = tree.lasts
        paths = [path_to(last, tree.ends) for last in lasts]
        keep_keys = self.cache.keeper(places, paths)
        known = min(shared_prefix(self.known.ids, ids[:-1]) for ids in prompts) if self.known else 0
        if self.known and known:
            tree = without_prefix(tree, SharedPrefix(self.known.ids[:known], {self.scorer: self.known.first(known)}))
        self.computed_tokens += tree.input_ids.size
        context = self.scorer.prepare(tree, recurrent_states=self.states)
        assert context.attention is not None
        context.attention.wrappers.append(keep_keys)
        logits = self.scorer.head(context, lasts - known).logits()
        groups = zip(samples, paths, strict=True)
        computed = (Computed(sample, known, path[known:] - known) for group, path in groups for sample in group)
        self.routes.add(routes_of_pass(context), computed)
        return logits, context.position_shift

    def feed(self, ids: Tensor, is_going: Callable[[int], bool], pauses: bool = False) -> None:
        """Gives each row whose logits were returned last its next token. A row that has ended leaves, or pauses."""
        self._ids.index_copy_(0, on_device(self._latest, ids.device), ids)
        for index in self._latest:
            if not is_going(self._rows[index].sample):
                row = self._rows.pop(index)
                if pauses:
                    self._paused[index] = row

    def release(self, sample: int) -> None:
        """Frees the paused row of this sample."""
        del self._paused[self._place_of(sample)]

    def row_tokens_for(self, turn: Resumed, max_tokens: int) -> int:
        """Returns how many tokens the paused row must hold, for the turn's prompt and a sample of `max_tokens`."""
        shared = min(turn.kept, self._paused[self._place_of(turn.paused)].prompt_length)
        return len(turn.ids) - shared + max_tokens

    def _place_of(self, paused: int) -> int:
        return next(index for index, row in self._paused.items() if row.sample == paused)

    def extend(self, turns: Sequence[Resumed]) -> Tensor:
        """Sets paused rows going again, and returns their first logits. A group's equal rows are computed once."""
        added: list[Appended] = []
        ids = []
        alike: dict[tuple[int, int, bytes], int] = {}  # equal turns, to their place in `added`
        sources = []
        self._latest = [self._place_of(turn.paused) for turn in turns]
        for index, turn in zip(self._latest, turns, strict=True):
            cell = self._paused[index].cell
            shared = min(turn.kept, self._paused.pop(index).prompt_length)
            place = cell // self.cache.capacity.group
            self._rows[index] = _Row(turn.sample, cell, shared, len(turn.ids) - shared)
            sources.append(alike.setdefault((place, shared, turn.ids.tobytes()), len(added)))
            if sources[-1] == len(added):
                added.append(Appended(index, place, shared, turn.kept - shared, len(turn.ids) - turn.kept))
                ids.append(turn.ids[turn.kept :])
        device = self.scorer.device
        lasts = np.cumsum([entry.tokens for entry in added]) - 1
        self.scorer.prepare(None, recurrent_states=self.states)
        new = on_device(np.concatenate(ids).astype(np.int64), device)
        hidden = _hidden(self.scorer, new, CacheAppend(self.cache, added))
        self.computed_tokens += len(hidden)
        tokens = np.split(np.arange(len(hidden)), lasts[:-1] + 1)
        pieces = (Computed(turn.sample, turn.kept, tokens[source]) for turn, source in zip(turns, sources, strict=True))
        self.routes.add(routes_of_pass(self.scorer.context), pieces)
        if len(added) < len(turns):
            computed = on_device([added[source].row for source in sources], device)
            longest = max(self._rows[index].row_length for index in self._latest)
            self.cache.move_rows(computed, on_device(self._latest, device), longest)
        return _logits(self.scorer, hidden[on_device(lasts, device)])[on_device(sources, device)]

    def step(self) -> tuple[list[int], Tensor]:
        """Computes the token that each row was fed. Returns the rows' sample numbers, and their next logits."""
        scorer = self.scorer
        size = self._size()
        self._close_up(size)
        self._upload_rows()
        scorer.prepare(None, recurrent_states=self.states, is_compiled="compiled_decoding" in scorer.optimizations)
        step = partial(_step, scorer, self._ids, self._shifts, self.cache.layers, self._where, size)
        is_replayed = "cuda_graphs" in scorer.optimizations
        logits, routes = self._graphs.run(size, step, scorer.optimizations.is_verified) if is_replayed else step()
        self._latest = sorted(self._rows)
        rows = self._rows.items()
        self.routes.add(routes, (Computed(row.sample, row.prompt_length + row.row_length, [at]) for at, row in rows))
        for row in self._rows.values():
            row.row_length += 1
        self.computed_tokens += len(self._rows)
        samples = [self._rows[index].sample for index in self._latest]
        return samples, logits if len(samples) == size.rows else logits[on_device(self._latest, scorer.device)]

    def idle(self) -> None:
        """Runs a pass over a dummy token, because a sharded model's other ranks need this rank in every pass."""
        self.scorer.head(self.scorer.prepare(unscored_tree([np.zeros(1, np.int32)])), np.zeros(1, np.int64))

    def _size(self) -> StepSize:
        rows = self._rows.values()
        needed = StepSize(len(rows), max(row.prompt_length for row in rows), max(row.row_length for row in rows) + 1)
        if not self._is_static:
            return needed
        # Each size is rounded up to the smallest step's times a power of two, within the cache.
        cache = self.cache.capacity
        limits = zip(needed, SMALLEST_STEP, (cache.rows, cache.prompt_tokens, cache.row_tokens), strict=True)
        return StepSize(*(min(rounded_up(size, steps=1, least=least), limit) for size, least, limit in limits))

    def _close_up(self, size: StepSize) -> None:
        """Moves the rows that lie beyond the step into its holes. A paused row that is in the way changes places."""
        beyond = [index for index in self._rows if index >= size.rows]
        holes = [index for index in range(size.rows) if index not in self._rows]
        holes = sorted(holes, key=self._paused.__contains__)[: len(beyond)]
        if self.states.by_layer and len(self.states.prompt_of_row) != size.rows:
            order = np.arange(size.rows).clip(max=len(self.states.prompt_of_row) - 1)  # a spare row copies the last
            order[holes] = beyond
            self.states.keep_rows(order, self.scorer.device)
        if not beyond:
            return
        moves = dict(zip(beyond, holes, strict=True))
        moves |= {hole: source for source, hole in moves.items() if hole in self._paused}
        tokens = max([size.row_tokens, *(self._paused[hole].row_length for hole in holes if hole in self._paused)])
        sources, targets = (on_device(list(places), self.scorer.device) for places in (moves, moves.values()))
        self.cache.move_rows(sources, targets, tokens)
        self._ids.index_copy_(0, targets, self._ids.index_select(0, sources))
        self._rows = {moves.get(index, index): row for index, row in self._rows.items()}
        self._paused = {moves.get(index, index): row for index, row in self._paused.items()}

    def _upload_rows(self) -> None:
        """Copies each row's place and lengths into the tables on the device.

        An empty row or cell gets zeros, which point at something that can be read. A paused row that lies within the
        step writes beyond all that is ever read.
        """
        tables = [np.zeros(len(table), np.int64) for table in self._where]
        cells, prompt_lengths, row_lengths, row_of_cell = tables
        for index, row in self._rows.items():
            cells[index] = row.cell
            prompt_lengths[index] = row.prompt_length
            row_lengths[index] = row.row_length
            row_of_cell[row.cell] = index
        row_lengths[list(self._paused)] = self.cache.capacity.row_tokens
        for table, values in zip(self._where, tables, strict=True):
            table.copy_(on_device(values, table.device))
        if self._shifts is not None:
            shifts = [self._rows[index].shift if index in self._rows else 0 for index in range(len(self._shifts))]
            self._shifts.copy_(on_device(shifts, self._shifts.device))


def measure_cache(scorer: Scorer) -> tuple[int, int]:
    """Returns the bytes that a cached token takes, as if every layer were the widest, and that a row's states take."""
    decoder = Decoder(scorer, Capacity(1, 1, 1, 2, 1))
    decoder.admit([np.zeros(2, np.int32)], [[0]])
    widths = [sum(x.shape[1] * x.shape[3] for x in layer.rows) for layer in decoder.cache.layers]
    width = max(widths, default=scorer.config.hidden_size)
    token_bytes = width * scorer.compute_dtype.itemsize * scorer.config.num_hidden_layers
    return token_bytes, sum(state.bytes_per_row for state in decoder.states.by_layer.values())


def _step(
    scorer: Scorer, ids: Tensor, shifts: Tensor | None, layers: list[Any], rows: Rows, size: StepSize
) -> tuple[Tensor, Tensor | None]:
    """Computes one more token in each row. Returns the logits, [rows, vocabulary], and any routes of those tokens.

    A CUDA graph records this call.
    """
    cache = CacheStep(layers, rows, size)
    hidden = _hidden(scorer, ids[: size.rows], cache, None if shifts is None else shifts[: size.rows])
    return _logits(scorer, hidden), routes_of_pass(scorer.context)


def _hidden(scorer: Scorer, ids: Tensor, cache: CacheStep | CacheAppend, shifts: Tensor | None = None) -> Tensor:
    ids = ids[None]
    positions = cache.positions if shifts is None else cache.positions + shifts
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions[None]}
    assert scorer.context is not None
    inputs |= scorer.context.model_kwargs
    hidden: Tensor = body_of(scorer.model)(**inputs, ftcli_cache=cache, use_cache=False)[0][0]
    return hidden


def _logits(scorer: Scorer, hidden: Tensor) -> Tensor:
    return chunked_head(scorer.model.get_output_embeddings(), scorer.config, hidden).logits()
