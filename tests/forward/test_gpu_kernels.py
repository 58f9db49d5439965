"""What FlashAttention, cuDNN, padding for graphs and FP8 are given, on a CPU, with their formulas for kernels."""

import copy
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from attention_reference import written_out
from conftest import ftcli
from hypothesis import given
from hypothesis import strategies as st
from scoring import scorer_of
from toys import assert_same_tensors, example, gradients, save_model, stock_loss, tiny_model, uneven_examples

from ftcli.data.packing import Packer, SharedPrefix, tree_batch
from ftcli.data.shared_prefix import without_prefix
from ftcli.forward import replay
from ftcli.forward.attention import cudnn, flash
from ftcli.forward.attention.plan import AttentionKind, AttentionPlan
from ftcli.forward.attention.window import Window
from ftcli.forward.fused import fp8
from ftcli.trainers.sft import CrossEntropy
from tests.forward.test_gpu_path import use_kernel

CPU = torch.device("cpu")
ROWS = st.lists(st.lists(st.integers(4, 6), min_size=1, max_size=9), min_size=1, max_size=6)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size=None):
    """flash-attn's function, as its documentation defines it."""
    results = []
    for path in range(len(cu_seqlens_q) - 1):
        queries, keys = (slice(*starts[path : path + 2].tolist()) for starts in (cu_seqlens_q, cu_seqlens_k))
        rows = [x.transpose(0, 1) for x in (q[queries], k[keys], v[keys])]
        new, total = len(q[queries]), len(k[keys])
        assert new <= max_seqlen_q and total <= max_seqlen_k and causal
        behind = torch.arange(total - new, total)[:, None] - torch.arange(total)
        sees = (behind >= 0) & (behind <= (window_size[0] if window_size else total))
        results.append(F.scaled_dot_product_attention(*rows, sees, scale=softmax_scale, enable_gqa=True))
    return torch.cat(results, 1).transpose(0, 1), "the logsumexp"


@pytest.fixture
def kernels(monkeypatch):
    use_kernel(monkeypatch, written_out)
    monkeypatch.setattr(flash, "TYPES", (torch.float32,))
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_varlen_func=varlen))
    monkeypatch.setattr(cudnn, "SHORTEST_COPIED", 200)
    dense = F.scaled_dot_product_attention
    monkeypatch.setattr(cudnn, "kernel", lambda *x: dense(*x[:3], is_causal=True, scale=x[3], enable_gqa=True))


@given(ROWS, st.integers(0, 3), st.sampled_from([None, 64]))
def test_each_path_has_its_tokens_ancestors_as_keys(rows, prefix, size):
    batch = tree_batch([example([9] * prefix + row) for row in rows])
    if prefix:
        size = None
        batch = without_prefix(batch, SharedPrefix(np.full(prefix, 9)))
    paths = flash.plan_paths(batch.positions, prefix, CPU, size)
    ids = [9] * prefix + batch.input_ids[0].tolist()
    leaves = sorted({(9,) * prefix + tuple(row) for row in rows if not any(r[: len(row)] == row != r for r in rows)})
    padding = size - len(ids) if size else 0
    if sum(map(len, leaves)) + padding > 2 * (len(ids) + padding):
        assert paths is None
        return
    keys = range(len(ids)) if paths.key_tokens is None else paths.key_tokens.tolist()
    starts = paths.key_starts.tolist()
    assert [tuple(ids[key] for key in keys[starts[i] : starts[i + 1]]) for i in range(len(leaves))] == leaves
    assert paths.query_starts[-1] == len(batch.positions) + padding


def kernel_for(rows, window=None, **changes):
    batch = tree_batch([example(row) for row in rows])
    plan = AttentionPlan(batch.positions, batch.ends, frozenset({"cudnn", "flash2", "flex", "cascade"}))
    kind = AttentionKind(((4, 64), (2, 64), (2, 64)), torch.bfloat16, 1.0, None, window, False)
    return plan.kernel_for(kind._replace(**changes), CPU)


def test_the_trees_shape_and_the_kind_of_layer_choose_the_kernel():
    forked = [[4] * 10 + [label] * 40 for label in (5, 6, 7)]
    assert kernel_for([[4] * 300]) == kernel_for([[4] * 512, [5] * 512]) == "cudnn"
    assert kernel_for([[4] * 300, [5] * 400]) == kernel_for(forked) == kernel_for([[4] * 300], Window(99)) == "flash2"
    long = [[4] + [label] * 1000 for label in (5, 6)]
    assert kernel_for([row + [7] * 50 for row in long]) == "cudnn"
    assert kernel_for(long) == kernel_for([*long, [7] * 2000]) == "flash2"
    assert kernel_for([[4] * 40 + [label] * 10 for label in range(5, 15)]) == "flex"
    assert kernel_for(forked, Window(20, is_chunked=True)) == kernel_for(forked, cap=30.0) == "flex"
    assert kernel_for(forked, has_sinks=True) == kernel_for(forked, dtype=torch.float32) == "flex"


ONE_ROW = [example(list(range(4, 50)))]
EQUAL_ROWS = [example(list(range(first, first + 256))) for first in (4, 9)]
NEARLY_EQUAL_ROWS = [example([4, 5, *range(first, first + length)]) for first, length in ((6, 250), (7, 231), (8, 240))]
FORKED = [example([4, 5, 6, *range(first, first + length)]) for first, length in ((7, 30), (8, 11), (9, 20))]


@pytest.mark.parametrize("is_padded", [True, False])
@pytest.mark.parametrize(
    ("kernel", "family", "rows"),
    [
        ("flash3", "mistral", FORKED),
        ("cudnn", "llama", ONE_ROW),
        ("cudnn", "qwen3", EQUAL_ROWS),
        ("cudnn", "llama", NEARLY_EQUAL_ROWS),
        ("flash3", "gpt2", EQUAL_ROWS),
        ("flex", "gemma2", uneven_examples()),
        ("flex", "qwen3_moe", uneven_examples()),
    ],
)
def test_each_kernel_gives_the_stock_loss_and_gradients_also_at_a_graphs_size(kernels, kernel, family, rows, is_padded):
    (model := tiny_model(family)).set_attn_implementation("eager")
    stock = copy.deepcopy(model)
    (expected := stock_loss(stock, rows)).backward()
    scorer = scorer_of(model, more=["chunked_head", kernel, *["training_graphs"] * is_padded])
    scorer.optimizations.replay.records = False
    with torch.no_grad():
        scorer(tree_batch(rows))  # which shows the kinds of layer
    assert set(scorer.context.attention.kernel_of_layer.values()) == {kernel}
    loss = CrossEntropy().sums(scorer, tree_batch(rows))["loss"] / CrossEntropy().count(rows)
    assert scorer.context.is_replayed == is_padded
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), 1e-5)
    assert_same_tensors(gradients(model), gradients(stock))


@given(st.integers(replay.SMALLEST, 1 << 20))
def test_padding_is_under_a_sixteenth(tokens):
    size = replay.padded_size(tokens)
    assert tokens <= size < tokens * 17 / 16 and replay.padded_size(size) == size


@given(st.lists(st.integers(2, 60), min_size=1, max_size=30))
def test_evened_micro_batches_are_as_many_and_no_larger(lengths):
    examples = [example([number + 4] * length) for number, length in enumerate(lengths)]
    full, even = (Packer("tree", 200, evens_sizes=evens).cut(examples) for evens in (False, True))
    full_sizes, even_sizes = ([sum(row.tokens for row in micro) for micro in cut] for cut in (full, even))
    assert len(even) == len(full) and sum(even_sizes) == sum(lengths)
    assert max(even_sizes) <= max(full_sizes) and even_sizes[-1] >= full_sizes[-1]


def in_fp8(matrix):
    """Each row to three bits after its leading one, as e4m3 has them, under a scale that is a power of two."""
    largest = matrix.abs().amax(1, keepdim=True)
    smallest_step = 2 ** (largest / 448).log2().ceil() * 2**-9
    step = torch.maximum(2 ** (matrix.abs().log2().floor() - 3), smallest_step)
    return (matrix / step).round() * step


def test_fp8_rounds_each_factor_by_its_rows_and_leaves_the_weights_gradient_alone():
    torch.manual_seed(0)
    x = (torch.randn(9, 32) * torch.logspace(-6, 3, 9)[:, None]).bfloat16().requires_grad_()
    weight, upstream = torch.randn(48, 32, requires_grad=True), torch.randn(9, 48).bfloat16()
    y = fp8.linear(x, weight)
    dx, d_weight = torch.autograd.grad(y, [x, weight], upstream)
    x, weight, upstream = (tensor.detach().double() for tensor in (x, weight, upstream))
    expected = [in_fp8(x) @ in_fp8(weight).T, in_fp8(upstream) @ in_fp8(weight.T).T, upstream.T @ x]
    for found, formula in zip((y, dx, d_weight), expected, strict=True):
        assert ((found - formula).norm(dim=1) / formula.norm(dim=1)).max() < 2**-8
    assert ((y - x @ weight.T).norm(dim=1) / y.norm(dim=1)).min() > 2**-7


@pytest.mark.parametrize("adapter", ["{r: 2}", "null"])
@pytest.mark.slow_after(1)
def test_fp8_changes_only_the_training_steps_and_its_run_can_be_used(project, adapter):
    wide = tiny_model(hidden_size=128, intermediate_size=128)
    project.recipe["base_model"] = str(save_model(wide, project.folder / "wide"))
    settings = [f"adapter={adapter}", "data.eval=2", "trainer.max_steps=2"]
    project.run("train", *settings, "trainer.precision=bf16", "output_dir=bf16")
    assert "emulated" in project.run("train", *settings, "trainer.precision=fp8").stderr
    ours, theirs = (project.metrics(output=project.folder / name)[0] for name in ("run", "bf16"))
    assert ours["loss"] != theirs["loss"] and ours["grad_norm"] == pytest.approx(theirs["grad_norm"], 0.05)
    before, after = project.metrics("eval")
    assert before["loss"] == pytest.approx(project.metrics("eval", project.folder / "bf16")[0]["loss"], 1e-3)
    evaluated = json.loads(ftcli("evaluate", project.output, "--json").stdout)
    assert evaluated["metrics"]["loss"]["tuned"]["value"] == pytest.approx(after["loss"], 1e-2)  # in fp32 on some CPUs
    assert json.loads(ftcli("export", project.output, "--json").stdout)["kept"] == pytest.approx(1, abs=0.05)


def test_fp8_is_an_error_where_it_would_do_nothing(project):
    assert "has no linear layer whose sides" in project.run("train", "trainer.precision=fp8", status=2).stderr
    assert "trainer.save_dtype" in project.run("validate", "trainer.save_dtype=fp8", status=2).stderr


def test_a_step_logs_its_share_of_the_matrix_rate(project, monkeypatch):
    monkeypatch.setattr("ftcli.build.run.matrix_rate", lambda *_: 1e9)
    project.run("train", "adapter.r=2", "trainer.max_steps=1")
    (line,) = project.metrics()
    model = tiny_model()
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    operations = 4 * (in_layers * line["computed_tokens"] + model.lm_head.weight.numel() * line["scored_tokens"])
    assert line["matrix_share"] == pytest.approx(operations / line["seconds"] / 1e9)
    assert line["tokens_per_second"] == line["computed_tokens"] / line["seconds"] and 0 <= line["idle_share"] < 1
