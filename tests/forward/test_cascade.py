"""Attention merged by logsumexp, against the softmax of a dense mask."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import example, tiny_model

from ftcli.build.runner import describe
from ftcli.data.packing import tree_batch
from ftcli.forward.attention import cascade, masked
from tests.forward.test_families import assert_matches_stock, checked

CPU = torch.device("cpu")
ROWS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=14), min_size=1, max_size=7)


@given(ROWS, st.integers(0, 5), st.integers(1, 20))
def test_each_pair_is_attended_once_and_gives_the_dense_result_and_gradients(rows, prefix, longest):
    ends = tree_batch([example(row) for row in rows]).ends
    with patch.dict(cascade.LONGEST_CAUSAL, cpu=longest):
        blocks = cascade.plan_blocks(ends, prefix, CPU)
    i, j = np.indices((len(ends), len(ends)))
    sees = torch.tensor(np.pad((j <= i) & (i < ends[j]), ((0, 0), (prefix, 0)), constant_values=True))
    times = torch.zeros(sees.shape)
    for queries, keys, is_causal in blocks:
        ones = torch.ones_like(times[queries, keys])
        times[queries, keys] += ones.tril() if is_causal else ones
    assert torch.equal(times, sees.float())

    torch.manual_seed(len(ends))
    shapes = [(4, len(ends)), (2, prefix + len(ends)), (2, prefix + len(ends))]
    query, key, value = inputs = [torch.randn(1, *shape, 8, dtype=torch.float64).requires_grad_() for shape in shapes]
    logits = (query @ key.repeat_interleave(2, 1).mT * 0.7).masked_fill(~sees, -torch.inf)
    expected = (logits.softmax(-1) @ value.repeat_interleave(2, 1)).transpose(1, 2)
    found, upstream = cascade.attend(query, key, value, blocks, 0.7), torch.randn_like(expected)
    torch.testing.assert_close(*([one, *torch.autograd.grad(one, inputs, upstream)] for one in (found, expected)))


def test_no_mask_is_built_unless_a_window_is_reached(monkeypatch):
    scorer, _ = checked(tiny_model("mistral"))
    monkeypatch.setattr(masked.Subtrees, "plan", lambda *_: 1 / 0)
    scorer(tree_batch([example([4] * 20), example([4, 5, 6])]))
    with pytest.raises(ZeroDivisionError):
        scorer(tree_batch([example([4] * 21)]))


def test_a_wrong_backward_kernel_is_left_for_masks(monkeypatch):
    own = cascade._backward_kernel
    monkeypatch.setattr(cascade, "_backward_kernel", lambda *given: [1.01 * part for part in own(*given)])
    scorer, report = checked(tiny_model())
    assert "cascade" not in report.enabled and "attention without masks does not suit" in describe(report)
    assert_matches_stock(scorer, tiny_model())
