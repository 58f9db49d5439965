"""The heaviest micro-batches that the run's own data will make."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ftcli.build.data import DataSummary
from ftcli.data.branches import leaves, path_to, plan_calls
from ftcli.data.cache.splits import Split
from ftcli.data.dataset import Order
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer, tree_batch
from ftcli.data.shared_prefix import passes_of
from ftcli.forward.attention.masked import Subtrees
from ftcli.generation.rollout import prompt_of
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Common

_STEPS, _MICRO_BATCHES = 3, 4  # how many of the heaviest are looked at
_PASS_COST = 1 / 16  # in tokens, as a share of the least budget at which the device is kept busy
_TOLERATED = 1.2
_SAMPLED = 4000  # examples, to count computed tokens on


class Load(NamedTuple):
    """The sizes of one micro-batch that its memory depends on."""

    tokens: int
    scored: int
    queries: int  # summed over masked attention's blocks, each of which has its own copy of the prefix that it sees
    keys: int
    pairs: int
    prompt: int  # the longest
    depth: int  # the longest sequence
    mixer_calls: Sequence[tuple[int, ...]] = ()  # the rows and length of each call of a token mixer
    image_tokens: int = 0


def heavy_steps(recipe: Recipe, data: DataSummary) -> list[list[Example]]:
    """Those of the first epoch with the most tokens, and the longest record alone. Samples run to their limit."""
    train = data.preview
    order = data.order
    options = recipe.trainer
    sizes = train.used_column("tokens")
    steps = data.steps // options.updates_per_batch
    visited = order.rows_in(0)[: max(1, steps) * order.batch_size]
    totals = np.add.reduceat(sizes[visited], np.arange(0, len(visited), order.batch_size))
    chosen = [order.rows_of(int(index) + 1) for index in np.argsort(totals)[-_STEPS:]]
    examples = [[train[row] for row in rows] for rows in (*chosen, [int(visited[sizes[visited].argmax()])])]
    if recipe.data.streams and (cap := recipe.preprocessing.global_max_sequence_length):  # a later row may fill it
        examples.append(steps_of_length(cap, options)[0][:1])
    if options.samples_per_prompt:
        examples += [[sample for one in step for sample in _samples(one, options)] for step in examples]
    if expert := data.expert:
        examples.append([expert[int(expert.used_column("tokens").argmax())]])
    return examples


def steps_of_length(length: int, options: Common) -> list[list[Example]]:
    """In place of data: a step of rows that have this many tokens, share none, and are trained on whole."""
    weights = np.ones(length, np.float32)
    rows = [Example("", (TokenSequence(np.full(length, row, np.int32), weights),)) for row in range(options.batch_size)]
    return [[sample for row in rows for sample in _samples(row, options)] if options.samples_per_prompt else rows]


def _samples(example: Example, options: Common) -> Iterator[Example]:
    prompt = prompt_of(example)
    most = options.longest_sample
    weights = np.concatenate([np.zeros(len(prompt), np.float32), np.ones(most, np.float32)])
    for number in range(options.samples_per_prompt):
        yield Example("", (TokenSequence(np.concatenate([prompt, np.full(most, number, np.int32)]), weights),))


class Epoch(NamedTuple):
    """The work in the first epoch."""

    stored_tokens: int
    computed_tokens: int
    passes: int  # over all ranks
    is_exact: bool  # or it is scaled up from a sample of the steps


def epoch_of(train: Split, order: Order, packer: Packer, ranks: int) -> Epoch:
    """Counts what training will compute, by cutting the steps as it will."""
    steps = order.steps_per_epoch
    sizes = train.used_column("tokens")
    sampled = np.linspace(1, steps, min(steps, max(1, _SAMPLED // order.batch_size))).round().astype(int)
    stored = 0
    computed: list[int] = []
    for step in sampled.tolist():
        rows = order.rows_of(step)
        stored += int(sizes[rows].sum())
        for micros in packer.assign([train[row] for row in rows], ranks):
            computed += [one.computed_tokens for one in passes_of(packer, micros)]
    total = int(sizes[order.rows_in(0)].sum())
    scale = total / stored
    return Epoch(total, round(sum(computed) * scale), round(len(computed) * scale), len(sampled) == steps)


def sharing_budget(steps: Sequence[Sequence[Example]], packer: Packer) -> int:
    """Doubles the packer's budget until the steps cost little more than they would in one micro-batch each.

    They cost the tokens that are computed again in another micro-batch, and something for each pass.
    """
    least = packer.budget

    def cost(budget: int) -> float:
        tried = replace(packer, budget=budget)
        passes = [one for step in steps for one in passes_of(tried, tried.cut(step))]
        count = len(passes) + sum(one.batch.ends_prefix for one in passes)  # a prefix has a pass of its own
        return sum(one.computed_tokens for one in passes) + count * least * _PASS_COST

    whole = max(least, largest_step(steps))
    budgets = [least << times for times in range(((whole - 1) // least).bit_length() + 1)]
    lowest = cost(budgets[-1])
    return next(budget for budget in budgets if cost(budget) <= _TOLERATED * lowest)


def largest_step(steps: Sequence[Sequence[Example]]) -> int:
    """Its tokens, as one tree."""
    return max(tree_batch(step).input_ids.size for step in steps)


def loads(
    steps: Sequence[Sequence[Example]], budget: int, ranks: int, cap: int | None, call_cost: int | None = None
) -> Iterator[Load]:
    """The sizes of each step's largest micro-batches, at this budget of tokens. `call_cost` is for token mixers."""
    packer = Packer("tree", budget)
    for step in steps:
        cut = [Example("", tuple(s.cut(cap) for s in one.sequences)) for one in step]
        micros = [micro for own in packer.assign(cut, ranks) for micro in own]
        for micro in sorted(micros, key=lambda m: sum(len(s) for one in m for s in one.sequences))[-_MICRO_BATCHES:]:
            batch = packer.batch(micro)
            assert batch.positions is not None and batch.ends is not None
            sizes = np.array(
                [(len(q), len(k)) for q, k, *_ in Subtrees(batch.positions, batch.ends).blocks(None, False)]
            )
            queries, keys = sizes.sum(0).tolist()
            pairs = int(sizes.prod(1).sum())
            prompt = max(len(prompt_of(one)) for one in micro)
            calls = (
                plan_calls([path_to(leaf, batch.ends) for leaf in leaves(batch.ends)], call_cost, True)
                if call_cost
                else []
            )
            shapes = [call.tokens.shape for call in calls]
            depth = int(batch.positions.max()) + 1
            tokens = batch.input_ids.size, len(batch.targets.ids)
            yield Load(*tokens, queries, keys, pairs, prompt, depth, shapes, int((batch.input_ids < 0).sum()))
