"""Seeded properties of the layouts, and of attention over them."""

from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scoring import LAYOUTS
from toys import example

from ftcli.data.dataset import Order
from ftcli.data.example import Example, TokenSequence
from ftcli.data.packing import Packer, padded_batch, tree_batch
from ftcli.forward.attention import dispatch as attention
from ftcli.forward.attention import masked
from ftcli.forward.attention.plan import AttentionPlan

# Few distinct ids make shared prefixes, duplicates and rows inside rows common; 256 and 70000 test the byte order.
tokens = st.tuples(st.sampled_from([0, 1, 256, 70000]), st.sampled_from([0.0, 1.0, 0.5]))
sequences = st.lists(tokens, min_size=2, max_size=12).map(
    lambda pairs: TokenSequence.of([i for i, _ in pairs], [0.0] + [w for _, w in pairs[1:]])
)
steps = st.lists(st.lists(sequences, min_size=1, max_size=3), min_size=1, max_size=8).map(
    lambda rows: [Example(str(index), tuple(row)) for index, row in enumerate(rows)]
)


def flat(examples):
    return [sequence for one in examples for sequence in one.sequences]


def wanted_targets(examples):
    """(sequence, context, target, weight), straight from the definition."""
    return sorted(
        (number, s.ids[:i].tolist(), int(s.ids[i]), float(s.weights[i]))
        for number, s in enumerate(flat(examples))
        for i in range(1, len(s))
        if s.weights[i]
    )


def found_targets(batch, context):
    t = batch.targets
    rows = zip(t.sequence.tolist(), map(context, t.source), t.ids.tolist(), t.weights.tolist(), strict=True)
    return sorted(rows)


def seen_by(batch, i):
    return [int(batch.input_ids[0, j]) for j in range(i + 1) if i < batch.ends[j]]


@given(steps)
def test_a_tree_holds_each_distinct_prefix_once(examples):
    batch = tree_batch(examples)
    prefixes = {tuple(s.ids[:n].tolist()) for s in flat(examples) for n in range(1, len(s) + 1)}
    contexts = [tuple(seen_by(batch, i)) for i in range(batch.input_ids.size)]
    assert sorted(contexts) == sorted(prefixes)
    assert batch.positions.tolist() == [len(context) - 1 for context in contexts]


@given(steps)
def test_every_target_of_a_tree_has_its_own_context(examples):
    batch = tree_batch(examples)
    assert found_targets(batch, lambda source: seen_by(batch, source)) == wanted_targets(examples)


@given(steps)
def test_every_target_of_padded_rows_has_its_own_context(examples):
    batch = padded_batch(examples)
    width = batch.input_ids.shape[1]
    found = found_targets(batch, lambda source: batch.input_ids[source // width, : source % width + 1].tolist())
    assert found == wanted_targets(examples)
    assert batch.mask.tolist() == [[int(i < len(s)) for i in range(width)] for s in flat(examples)]
    assert batch.input_ids.dtype == batch.mask.dtype == batch.targets.ids.dtype == np.int64


@given(steps, st.sampled_from(["tree", "shared", "padded"]))
def test_without_the_last_tokens_every_target_keeps_its_context(examples, layout):
    batch = Packer.using(LAYOUTS[layout], 100, skips_last=True).batch(examples)
    width = batch.input_ids.shape[1]

    def context(source):
        if batch.is_tree:
            return seen_by(batch, source)
        return batch.input_ids[source // width, : source % width + 1].tolist()

    assert found_targets(batch, context) == wanted_targets(examples)
    longest = batch.positions.max() + 1 if batch.is_tree else width
    assert longest == max(map(len, flat(examples))) - 1


@given(steps, st.sampled_from(["tree", "padded"]), st.integers(1, 60))
def test_micro_batches_keep_every_example_whole_and_within_the_budget(examples, layout, budget):
    packer = Packer.using(LAYOUTS[layout], budget)
    micros = packer.cut(examples)
    assert sorted((e.source, len(e.sequences)) for m in micros for e in m) == [
        (e.source, len(e.sequences)) for e in examples
    ]
    assert all(len(micro) == 1 or packer.batch(micro).input_ids.size <= budget for micro in micros)


@given(steps, st.sampled_from(["tree", "padded"]), st.integers(1, 60), st.integers(1, 9))
def test_dealing_gives_every_example_to_exactly_one_rank(examples, layout, budget, ranks):
    hands = Packer.using(LAYOUTS[layout], budget).assign(examples, ranks)
    assert len(hands) == ranks and all(micro for hand in hands for micro in hand)
    assert sorted(e.source for hand in hands for micro in hand for e in micro) == [e.source for e in examples]


def test_ranks_get_equal_shares_of_the_tokens():
    examples = [example([i] * length) for i, length in enumerate([30, 10, 10, 10])]
    assert [len(micro) for (micro,) in Packer("tree", 100).assign(examples, 2)] == [1, 3]


def test_a_shared_prefix_counts_once_against_the_budget():
    system = list(range(100))
    assert len(Packer("tree", 120).cut([example([*system, i, i]) for i in range(10)])) == 1


@given(steps, st.sampled_from([None, 1, 3, 50]), st.sampled_from([None, 2.0]), st.integers(1, 20), st.integers(1, 20))
def test_blockwise_attention_equals_one_dense_mask(examples, window, softcap, merge, split):
    batch = tree_batch(examples)
    size = batch.input_ids.size
    torch.manual_seed(size)
    query, (key, value) = torch.randn(1, 4, size, 8), torch.randn(2, 1, 2, size, 8)
    i, j = np.indices((size, size))
    sees = (j <= i) & (i < batch.ends[j]) & (batch.positions[i] - batch.positions[j] < (window or size))
    logits = query @ key.repeat_interleave(2, 1).transpose(2, 3) * 0.3
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    expected = logits.masked_fill(~torch.tensor(sees), -torch.inf).softmax(-1) @ value.repeat_interleave(2, 1)
    with patch.multiple(masked, MERGE_UP_TO=merge, SPLIT_ABOVE=split):
        tree = AttentionPlan(batch.positions, batch.ends)
        found, _ = attention.tree_attention(
            None, query, key, value, None, scaling=0.3, softcap=softcap, sliding_window=window, ftcli_tree=tree
        )
    torch.testing.assert_close(found, expected.transpose(1, 2))


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 2**32 - 1))
def test_each_epoch_visits_every_row_once(rows, batch_size, seed):
    order = Order(((rows, 1),), batch_size, seed)
    for epoch in range(3):
        first = epoch * order.steps_per_epoch + 1
        visited = [row for step in range(first, first + order.steps_per_epoch) for row in order.rows_of(step)]
        assert sorted(visited) == list(range(rows))


def test_the_order_changes_with_epoch_and_seed_unless_shuffling_is_off():
    orders = [Order(((30, 1),), 30, seed).rows_of(step) for seed in (0, 1) for step in (1, 2)]
    assert len(set(map(tuple, orders))) == 4
    assert [Order(((5, 1),), 3, None).rows_of(step) for step in (1, 2, 3)] == [[0, 1, 2], [3, 4], [0, 1, 2]]


def test_a_weight_repeats_a_source_or_takes_another_part_each_epoch():
    order = Order(((3, 2), (8, 0.25), (2, 1.5)), 4, seed=0)
    epochs = [sorted(order.rows_in(epoch).tolist()) for epoch in range(4)]
    assert order.steps_per_epoch == 3 and all(epoch[:6] == [0, 0, 1, 1, 2, 2] for epoch in epochs)
    assert sorted(row for epoch in epochs for row in epoch[6:8]) == list(range(3, 11))
    assert sorted(row for epoch in epochs[:2] for row in epoch[8:]) == [11, 11, 11, 12, 12, 12]


def test_ranks_get_equal_work_with_attentions_cost_included():
    rows = [example([5] * 300), *(example([number] * 30) for number in range(6, 36))]

    def short_rows_beside_the_long_one(pair_cost):
        return sum(map(len, Packer("tree", 999, pair_cost=pair_cost).assign(rows, 2)[0])) - 1

    assert short_rows_beside_the_long_one(0) == 10  # 600 tokens each
    assert short_rows_beside_the_long_one(0.01) == 4  # the long row costs 750, and a short one 34.5
