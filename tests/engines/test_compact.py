"""Compact full fine-tuning: no update and no gradient is lost in bf16."""

import math

import pytest
import torch
from conftest import ON_TRAINING_ROWS
from safetensors.torch import load_file
from toys import save_model, tiny_model

from ftcli.engines.compact import GradientSum

COMPACT = ["trainer.precision=bf16", "optimizer.compact=true"]


def test_a_sum_of_many_gradients_does_not_drift():
    parts = (1 + torch.randn(2000, 7, 9, generator=torch.Generator().manual_seed(0))).bfloat16()
    total, plain = GradientSum(parts[0].clone()), parts[0].clone()
    for part in parts[1:]:
        total.set(total.total().add_(part))
        plain += part
    exact = parts.double().sum(0)
    assert (total.total() / exact - 1).abs().max() < 1e-3 < 0.1 < (plain / exact - 1).abs().min()


def test_a_gradient_that_is_not_finite_stays_so():
    total = GradientSum(torch.zeros(4, dtype=torch.bfloat16))
    cuda_nan = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    total.set(torch.cat([cuda_nan, torch.tensor([math.inf, -math.inf])]))
    assert not total.total().isfinite().any()


def test_updates_far_below_bf16s_spacing_add_up_as_with_fp32_weights(project):
    start = tiny_model(hidden_size=64, initializer_range=0.1).bfloat16()
    project.recipe["base_model"] = str(save_model(start, project.folder / "base"))
    settings = ["trainer={max_steps: 6, batch_size: 11, micro_batch_tokens: 99}", "optimizer.learning_rate=2e-5"]
    project.run("train", *settings, "trainer.precision=bf16", "trainer.save_dtype=fp32", "output_dir=masters")
    assert "The optimizer is compact" in project.run("train", *settings, *COMPACT).stderr
    moved = {}
    for run in ("masters", "run"):
        weights = load_file(f"{run}/model/model.safetensors")
        moved[run] = torch.cat([(weights[name].float() - old).flatten() for name, old in start.state_dict().items()])
    assert moved["masters"].abs().max() < 1e-4  # and half of the spacing at 0.1 is 2.4e-4
    assert moved["run"] @ moved["masters"] / moved["masters"].square().sum() == pytest.approx(1, abs=0.05)
    first, expected = project.metrics()[0], project.metrics(output=project.folder / "masters")[0]
    assert first["grad_norm"] == pytest.approx(expected["grad_norm"], 2e-2)


def test_auto_is_compact_only_where_nothing_else_fits_and_a_resumed_run_stays_so(project):
    project.recipe["base_model"] = str(save_model(tiny_model(hidden_size=256), project.folder / "base"))
    project.recipe["trainer"] = {"precision": "bf16", "max_steps": 1, "micro_batch_tokens": 64, "batch_size": 2}
    project.recipe["trainer"] |= {"activation_checkpointing": False}
    project.recipe["optimizer"] = {"schedule": "constant", "warmup": 0, "compact": "auto"}
    usual, small = project.report()["memory"], project.report(*COMPACT)["memory"]
    assert not usual["compact"]
    tight = f"engine.device_memory={(usual['total'] + small['total']) / 2e6:.3f}MB"
    assert "The optimizer is compact" in project.run("train", tight, *ON_TRAINING_ROWS).stderr
    state = project.state()
    assert sum(state["memory"][part] for part in ("weights", "gradients", "optimizer")) < 7.1 * state["parameters"]
    assert "The optimizer is compact" in project.run("train", "trainer.max_steps=2", *ON_TRAINING_ROWS).stderr
    assert [line["step"] for line in project.metrics()] == [1, 2]
