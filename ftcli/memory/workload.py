"""Finds the heaviest micro-batches that the run's data will make, and counts the work in an epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ftcli.build.data import DataSummary
from ftcli.data.branches import leaves, path_to, plan_calls
from ftcli.data.cache.splits import Split
from ftcli.data.dataset import Order
from ftcli.data.example import Example, TokenSequence, one_by_one
from ftcli.data.packing import Packer, tree_batch
from ftcli.data.shared_prefix import passes_of
from ftcli.forward.attention.masked import Subtrees
from ftcli.generation.rollout import prompt_of
from ftcli.recipe.data import Task
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Common

_STEPS = 3  # how many of the heaviest are looked at
_MICRO_BATCHES = 4  # likewise, in each of those steps
_PASS_COST = 1 / 16  # in tokens, as a share of the least budget at which the device is kept busy
_TOLERATED = 1.2  # times the least cost, at which a larger budget is not worth its memory
_SAMPLED = 4000  # examples, to count computed tokens on


class Load(NamedTuple):
    """Holds the sizes of one micro-batch that its memory depends on."""

    tokens: int
    scored: int
    queries: int  # summed over masked attention's blocks, each of which has its own copy of the prefix that it sees
    keys: int
    pairs: int  # of a query and a key, in those blocks
    prompt: int  # the longest
    depth: int  # the longest sequence
    mixer_calls: Sequence[tuple[int, ...]] = ()  # the rows and length of each call of a token mixer
    image_tokens: int = 0


def heavy_steps(recipe: Recipe, data: DataSummary) -> list[list[Example]]:
    """Returns the examples of the first epoch's steps that have the most tokens, and the longest record alone.

    A trainer that samples also gets those steps with every sample run to its limit.
    """
    train = data.preview
    order = data.order
    options = recipe.trainer
    sizes = train.used_column("tokens")
    steps = data.steps // options.updates_per_batch
    visited = order.rows_in(0)[: max(1, steps) * order.batch_size]
    totals = np.add.reduceat(sizes[visited], np.arange(0, len(visited), order.batch_size))
    chosen = [order.rows_of(int(index) + 1) for index in np.argsort(totals)[-_STEPS:]]
    longest_row = int(visited[sizes[visited].argmax()])
    examples = [[train[row] for row in rows] for rows in (*chosen, [longest_row])]
    cap = recipe.preprocessing.global_max_sequence_length
    if recipe.data.streams and cap:  # a later row may fill it
        sides = 2 if options.task in (Task.PAIRS, Task.SCORED_PAIRS) else 1  # a pair's answers share a pass
        sequences = (TokenSequence(np.full(cap, side, np.int32), np.ones(cap, np.float32)) for side in range(sides))
        examples.append([Example("", tuple(sequences))])
    if options.separates_sequences:
        examples = list(map(one_by_one, examples))
    if options.samples_per_prompt:
        examples += [_longest_samples(step, options) for step in examples]
    expert = data.expert
    if expert:
        examples.append([expert[int(expert.used_column("tokens").argmax())]])
    return examples


def steps_of_length(length: int, options: Common) -> list[list[Example]]:
    """Returns one made-up step, whose rows have `length` tokens each, share none, and are trained on whole."""
    weights = np.ones(length, np.float32)
    rows = [Example("", (TokenSequence(np.full(length, row, np.int32), weights),)) for row in range(options.batch_size)]
    if options.samples_per_prompt:
        return [_longest_samples(rows, options)]
    return [rows]


def _longest_samples(examples: Sequence[Example], options: Common) -> list[Example]:
    """Returns made-up samples of each example's prompt, which run to their limit and share only the prompt."""
    length = options.longest_sample
    samples = []
    for example in examples:
        prompt = prompt_of(example)
        weights = np.concatenate([np.zeros(len(prompt), np.float32), np.ones(length, np.float32)])
        for number in range(options.samples_per_prompt):
            ids = np.concatenate([prompt, np.full(length, number, np.int32)])
            samples.append(Example("", (TokenSequence(ids, weights),)))
    return samples


class Epoch(NamedTuple):
    """Holds the counts of tokens and passes in the first epoch."""

    stored_tokens: int
    computed_tokens: int
    passes: int  # over all ranks
    is_exact: bool  # or it is scaled up from a sample of the steps


def epoch_of(train: Split, order: Order, options: Common, packer: Packer, ranks: int) -> Epoch:
    """Counts the first epoch's tokens and passes, by cutting its steps into micro-batches as training will."""
    steps = order.steps_per_epoch
    sizes = train.used_column("tokens")
    sampled = np.linspace(1, steps, min(steps, max(1, _SAMPLED // order.batch_size))).round().astype(int)
    stored = 0
    computed: list[int] = []
    for step in sampled.tolist():
        rows = order.rows_of(step)
        stored += int(sizes[rows].sum())
        examples = [train[row] for row in rows]
        for micros in packer.assign(one_by_one(examples) if options.separates_sequences else examples, ranks):
            computed += [planned.computed_tokens for planned in passes_of(packer, micros)]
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
        passes = [planned for step in steps for planned in passes_of(tried, tried.cut(step))]
        count = len(passes) + sum(planned.batch.ends_prefix for planned in passes)  # a prefix has a pass of its own
        return sum(planned.computed_tokens for planned in passes) + count * least * _PASS_COST

    whole = max(least, largest_step(steps))
    budgets = [least << times for times in range(((whole - 1) // least).bit_length() + 1)]
    lowest = cost(budgets[-1])
    return next(budget for budget in budgets if cost(budget) <= _TOLERATED * lowest)


def largest_step(steps: Sequence[Sequence[Example]]) -> int:
    """Returns the most tokens that any of the steps has, counting each shared prefix once."""
    return max(tree_batch(step).input_ids.size for step in steps)


def loads(
    steps: Sequence[Sequence[Example]], packer: Packer, ranks: int, cap: int | None, call_cost: int | None = None
) -> Iterator[Load]:
    """Yields the sizes of each step's largest micro-batches, as this Packer cuts them and with sequences cut to `cap`.

    `call_cost` is the cost of one more call of a token mixer, and None for a model that has none.
    """
    for step in steps:
        cut = [Example("", tuple(sequence.cut(cap) for sequence in example.sequences)) for example in step]
        micros = [micro for rank_micros in packer.assign(cut, ranks) for micro in rank_micros]
        for micro in sorted(micros, key=_stored_tokens)[-_MICRO_BATCHES:]:
            yield _load_of(micro, packer, call_cost)


def _stored_tokens(examples: Sequence[Example]) -> int:
    return sum(example.tokens for example in examples)


def _load_of(examples: Sequence[Example], packer: Packer, call_cost: int | None) -> Load:
    batch = packer.batch(examples)
    if batch.positions is None or batch.ends is None:  # an encoder's rows, with their padding
        tokens = batch.input_ids.size
        width = batch.input_ids.shape[1]
        return Load(tokens, len(batch.targets.ids), tokens, tokens, pairs=tokens * width, prompt=width, depth=width)
    blocks = Subtrees(batch.positions, batch.ends).blocks(None, False)
    sizes = np.array([(len(queries), len(keys)) for queries, keys, *_ in blocks])
    queries, keys = sizes.sum(0).tolist()
    mixer_calls = []
    if call_cost:
        paths = [path_to(leaf, batch.ends) for leaf in leaves(batch.ends)]
        mixer_calls = [call.tokens.shape for call in plan_calls(paths, call_cost, True)]
    return Load(
        tokens=batch.input_ids.size,
        scored=len(batch.targets.ids),
        queries=queries,
        keys=keys,
        pairs=int(sizes.prod(1).sum()),
        prompt=max(len(prompt_of(example)) for example in examples),
        depth=int(batch.positions.max()) + 1,
        mixer_calls=mixer_calls,
        image_tokens=int((batch.input_ids < 0).sum()),  # an image's tokens have negative ids
    )
