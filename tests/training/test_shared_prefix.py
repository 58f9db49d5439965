"""A prefix that micro-batches share is computed once, forward and backward, and changes no result."""

import copy
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from attention_reference import written_out
from conftest import JUDGED, REWARDS
from hypothesis import given
from hypothesis import strategies as st
from toys import assert_same_tensors, example, gradients, long_rope, save_model, stock_loss, tiny_model

from ftcli.data import shared_prefix
from ftcli.data.packing import Packer
from ftcli.engines.ranks import Ranks
from ftcli.memory.workload import sharing_budget
from ftcli.model.structure import checkpoint_activations
from ftcli.trainers.sft import CrossEntropy
from ftcli.training.runner import ModelRunner
from ftcli.training.terms import run_terms
from ftcli.training.trainer import Term
from tests.forward.test_families import checked, with_lora
from tests.forward.test_gpu_path import use_kernel


def logs(prefix=70, own=12, count=5, seed=0):
    """Rows with one system prompt, each scored from its fourth token of its own."""
    random = np.random.RandomState(seed)
    system = random.randint(4, 400, prefix).tolist()
    return [example([*system, 4 + i, *random.randint(4, 400, own - 1).tolist()], skip=prefix + 3) for i in range(count)]


def totals_of(scorer, rows, budget):
    packer = Packer.using(scorer.optimizations.names, budget)
    runner = ModelRunner(scorer, scorer, Ranks(scorer.device), False, packer)
    return run_terms(runner, [Term(CrossEntropy(), rows)], torch.Tensor.backward)


@pytest.mark.parametrize(
    ("family", "adapter", "recompute", "flex"),
    [
        ("llama", False, False, False),
        ("llama", True, True, False),
        ("gemma2", True, False, False),
        ("gemma2", False, True, True),
        ("gpt2", False, False, False),
        ("gpt_oss", False, False, False),
    ],
)
def test_the_loss_and_gradients_are_the_stock_ones(monkeypatch, family, adapter, recompute, flex):
    model = with_lora(tiny_model(family)) if adapter else tiny_model(family)
    model.set_attn_implementation("eager")
    stock = copy.deepcopy(model)
    if recompute:
        checkpoint_activations(model)
    if flex:
        use_kernel(monkeypatch, written_out)
    scorer, _ = checked(model, allows_gpu_attention=flex)
    rows = [*logs(), *logs(seed=1, count=2), example(list(range(4, 30)))]
    totals = totals_of(scorer.train(), rows, budget=100)
    (expected := stock_loss(stock, rows)).backward()
    assert totals.means[0, "loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_tensors(gradients(model), gradients(stock))
    assert totals.tokens["computed_tokens"] == 70 + 5 * 12 + 70 + 2 * 12 + 26


def test_experts_count_the_prefix_once_for_each_sequence():
    scorer, _ = checked(tiny_model("mixtral"))
    apart, whole = (
        totals_of(scorer.train(), logs(), budget).measurements.sums["expert_counts"] for budget in (100, 1000)
    )
    assert torch.equal(apart, whole) and whole.sum() == 2 * 2 * 5 * 82


def test_router_balancing_gives_the_same_step_when_the_prefix_is_carried(project):
    project.recipe["base_model"] = str(save_model(tiny_model("mixtral"), project.folder / "base"))
    project.recipe["data"]["system"] = "xq" * 50
    options = ["trainer.router_balancing=5", "trainer.max_steps=2", "optimizer={type: sgd, learning_rate: 0.1}"]
    for name, budget in (("whole", 2000), ("run", 100)):
        project.run("train", *options, f"trainer.micro_batch_tokens={budget}", f"output_dir={name}")
    for apart, whole in zip(project.metrics(), project.metrics(output=project.folder / "whole"), strict=True):
        for key in ("loss", "router_loss", "grad_norm", "max_expert_load"):
            assert apart[key] == pytest.approx(whole[key], 1e-5)
        assert apart["computed_tokens"] < 1.5 * whole["computed_tokens"]


def test_a_pass_that_runs_out_of_memory_frees_its_tensors_before_the_ranks_settle():
    scorer, _ = checked(tiny_model("llama"))
    runner, graphs = ModelRunner(scorer, scorer, Ranks(scorer.device), False, Packer("tree", 100)), []

    def backward(loss):
        graphs.append(weakref.ref(scorer.context.scores[0]))
        raise torch.OutOfMemoryError("out of memory")

    work = partial(run_terms, runner, [Term(CrossEntropy(), logs())], backward)
    assert runner.fits_everywhere(work, settle=lambda: graphs.append(graphs[0]())) is None
    assert graphs[1] is None


def test_a_model_whose_keys_would_not_do_computes_the_prefix_each_time():
    for model in (long_rope(), tiny_model("lfm2")):
        assert "carried_prefix" in checked(model)[1].blocked


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2, max_size=9), st.integers(1, 8)), min_size=1))
def test_no_token_that_predicts_a_target_is_taken_out(rows):
    micros = Packer("tree", 6).cut([example(ids, skip=min(skip, len(ids) - 1)) for ids, skip in rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_prefix, "SHORTEST", 1)
        groups = list(shared_prefix.by_shared_prefix(micros, 6))
    assert [micro for _, group in groups for micro in group] == micros
    for prefix, group in (one for one in groups if one[0]):
        for sequence in (row.sequences[0] for micro in group for row in micro):
            assert np.array_equal(sequence.ids[: len(prefix.ids)], prefix.ids)
            assert not sequence.weights[: len(prefix.ids) + 1].any()


def test_the_budget_grows_for_long_rows_only_where_the_prefix_cannot_be_carried():
    step = logs(prefix=4000, own=1000, count=8)
    assert sharing_budget([step], Packer("tree", 768, carries_prefixes=True)) == 768
    assert sharing_budget([step], Packer("tree", 768)) == 12288


@pytest.mark.parametrize(
    "trainer",
    [
        "{type: dpo}",
        "{type: kto}",
        "{type: reward}",
        "{type: gkd, teacher: teacher, on_policy: 0}",
        "{type: grpo, rewards: [rewards.py:even], beta: 0.1, group_size: 3, sampling: {max_new_tokens: 5}}",
    ],
)
@pytest.mark.slow_after(1)
def test_every_trainer_takes_the_steps_that_one_micro_batch_gives(project, monkeypatch, trainer):
    monkeypatch.chdir(project.folder)
    save_model(tiny_model("qwen3"), project.folder / "teacher")
    (project.folder / "rewards.py").write_text(REWARDS)
    project.write_rows([row | {"answer": row["chosen"]} for row in JUDGED])
    project.recipe |= {"data": {"train": "rows.jsonl", "system": "xq" * 50}, "adapter": {"r": 2}}
    options = [f"trainer={trainer}", "trainer.max_steps=2", "trainer.batch_size=3", "optimizer={type: sgd}"]
    options.append("trainer.precision=fp32")
    for name, budget in (("whole", 2000), ("run", 100)):
        project.run(
            "train",
            *options,
            "optimizer.learning_rate=0.1",
            f"trainer.micro_batch_tokens={budget}",
            f"output_dir={name}",
        )
    for apart, whole in zip(project.metrics(), project.metrics(output=project.folder / "whole"), strict=True):
        assert [apart["loss"], apart["grad_norm"]] == pytest.approx([whole["loss"], whole["grad_norm"]], 1e-4, 1e-6)
        assert apart["computed_tokens"] < 1.5 * whole["computed_tokens"]
