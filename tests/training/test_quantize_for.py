"""Training through a served format's rounding, against the formula with a straight-through gradient."""

import json
import re

import pytest
import rank_worker
import torch
from conftest import JUDGED, ON_TRAINING_ROWS, ftcli
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from toys import assert_same_tensors, save_model, stock_loss, tiny_model

from ftcli.data.example import Example, TokenSequence
from ftcli.engines.ranks import Ranks
from ftcli.model.grids import Grid
from ftcli.recipe.trainers import ServedFormat
from ftcli.runs.checkpoints import CheckpointReader

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
SGD = "optimizer={type: sgd, learning_rate: 0.3, schedule: constant, warmup: 0, max_grad_norm: null}"


def q4_0(block):
    """As ggml-quants.c has it."""
    d = block[block.abs().argmax()] / -8
    return ((block * (1 / d) + 8.5).int().clamp(max=15) - 8) * d.half().float()


def q8_0(block):
    d = block.abs().max() / 127
    return (block * (1 / d)).round() * d.half().float()


def by_block(rounding, weight):
    return torch.stack([rounding(block) for block in weight.detach().reshape(-1, 32)]).view(weight.shape).nan_to_num()


@given(st.sampled_from(ServedFormat), st.integers(0, 99), st.sampled_from([1e-7, 1e-4, 0.02, 30]))
def test_rounding_is_near_and_rounding_again_changes_nothing(served, seed, size):
    weight = torch.randn(6, 64, generator=torch.Generator().manual_seed(seed)) * size
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), -weight[2].abs()
    grid = Grid(served, 32)
    rounded = grid.rounded(weight)
    assert torch.equal(grid.rounded(rounded), rounded)
    assert torch.equal(Grid(served, 32, is_transposed=True).rounded(weight.T), rounded.T)
    if size > 1e-3:
        share = {"q4_0": 1 / 7.9, "q8_0": 1 / 220, "int4": 1 / 13.9, "fp8": 1 / 26}[served]
        assert ((rounded - weight).abs() <= share * weight.abs().amax(1, keepdim=True)).all()
        assert torch.equal(grid.rounded(rounded * (1 + 1e-7 * torch.randn(6, 64))), rounded)  # as merging leaves it


@pytest.fixture
def project(project):
    project.model = tiny_model(**SHAPE)
    project.recipe["base_model"] = str(save_model(project.model, project.folder / "base"))
    project.recipe["trainer"] |= {"quantize_for": "q4_0", "batch_size": 11, "max_steps": 3, "micro_batch_tokens": 99}
    return project


@pytest.mark.parametrize("has_adapter", [True, False], ids=["lora", "full"])
def test_each_step_is_the_formulas_and_the_export_has_the_rounded_weights(project, has_adapter):
    project.recipe["adapter"] = {"r": 2, "alpha": 4} if has_adapter else None
    project.run("train", SGD, "optimizer.learning_rate=0", "trainer.max_steps=1", "output_dir=start")
    project.run("train", SGD, *ON_TRAINING_ROWS, "trainer.save_every=1", "trainer.keep_checkpoints=3")
    rows = [
        Example("", tuple(TokenSequence.of(s["input_ids"], s["weights"]) for s in row["sequences"]))
        for row in project.dump()
    ]
    base = {name: weight.detach() for name, weight in project.model.named_parameters()}
    start = load_file("start/model/adapter_model.safetensors") if has_adapter else base
    trained = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}

    def weights():
        for name, weight in (base if has_adapter else trained).items():
            layer = f"base_model.model.{name.removesuffix('.weight')}"
            if f"{layer}.lora_A.weight" in trained:
                weight = weight + 2 * trained[f"{layer}.lora_B.weight"] @ trained[f"{layer}.lora_A.weight"]
            if weight.ndim == 2:
                weight = by_block(q4_0 if "_proj" in name else q8_0, weight) + (weight - weight.detach())
            yield name, weight

    def loss():
        rounded = dict(weights())
        return stock_loss(lambda **inputs: torch.func.functional_call(project.model, rounded, (), inputs), rows)

    for line in project.metrics():
        gradients = torch.autograd.grad(expected := loss(), list(trained.values()))
        assert line["loss"] == pytest.approx(expected.item(), 1e-5)
        assert line["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(gradients).item(), 1e-4)
        for (name, tensor), gradient in zip(trained.items(), gradients, strict=True):
            tensor.data -= 0.3 * gradient
            if line["step"] < 3:  # the next step starts from the run's values, since a last bit can change a code
                key = re.sub(r"(lora_.)", r"\1.default", name.removeprefix("base_model.model."))
                stored = CheckpointReader(project.output / f"checkpoints/step-{line['step']}").read(f"weight/{key}")
                torch.testing.assert_close(stored.view_as(tensor), tensor.data, rtol=1e-4, atol=1e-6)
                tensor.data = stored.view_as(tensor).clone()
    last = project.metrics("eval")[-1]["loss"]
    assert json.loads(ftcli("evaluate", "run", "--json").stdout)["metrics"]["loss"]["tuned"]["value"] == pytest.approx(
        last, 1e-5
    )
    ftcli("export", "run")
    exported = load_file("run/export/model.safetensors")
    assert_same_tensors(exported, {name: weight.detach() for name, weight in weights()}, 2e-3)  # a few codes may differ
    if has_adapter:
        project.recipe["adapter"] = {"path": "run/model"}
        going_on = project.report("trainer.quantize_for=null", "output_dir=next")
        assert any('trainer.quantize_for="q4_0"' in warning for warning in going_on["warnings"])
    assert stock_loss(type(project.model).from_pretrained("run/export"), rows).item() == pytest.approx(last, 1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer={learning_rate: 0.01, compact: true}", "trainer.precision=bf16", "trainer.quantize_for=null"],
        ["adapter={r: 2, modules_to_save: [lm_head]}", "optimizer.learning_rate=0.01"],
        ["optimizer={type: muon_clip, tau: 0.5, learning_rate: 0.01}", "trainer.quantize_for=int4"],
        ["optimizer={learning_rate: 0.01, compact: true}", "trainer.precision=bf16"],
    ],
    ids=["compact", "lora", "muon_clip", "compact and rounded"],
)
@pytest.mark.slow_after(2)
def test_a_stopped_run_resumes_exactly_and_its_checkpoint_scores_as_it_did(project, overrides):
    overrides = [*overrides, *ON_TRAINING_ROWS, "trainer.eval_every=2"]
    project.run("train", *overrides, "output_dir=unbroken")
    rank_worker.run_case(Ranks(torch.device("cpu")), project.save(), overrides, stop_after=2)
    scores = json.loads(ftcli("evaluate", "run/checkpoints/step-2", "--json").stdout)["metrics"]["loss"]["tuned"]
    ftcli("export", "run/checkpoints/step-2", "-o", "early", "--no-check")
    project.run("train", *overrides)
    (name,) = [path.name for path in project.output.glob("model/*.safetensors")]
    torch.testing.assert_close(load_file(f"run/model/{name}"), load_file(f"unbroken/model/{name}"), rtol=0, atol=0)
    tolerance = 1e-2 if "trainer.precision=bf16" in overrides else 1e-5
    assert scores["value"] == pytest.approx(project.metrics("eval")[1]["loss"], tolerance)


@pytest.mark.slow
def test_the_reference_is_the_rounded_model(project):
    project.write_rows(JUDGED)
    project.recipe |= {"data": {"train": {"path": "rows.jsonl", "streaming": True}}, "adapter": {"r": 2}}
    project.run("train", "trainer.type=dpo", "optimizer.learning_rate=0.01")
    first, *_, last = (line["loss"] for line in project.metrics())
    assert first == pytest.approx(0.693147, abs=1e-5) and last < 0.69


def test_what_the_format_cannot_hold_is_refused_before_training(project):
    save_model(tiny_model(hidden_size=40, num_hidden_layers=1, head_dim=10), project.folder / "odd")
    save_model(tiny_model("gpt2"), project.folder / "gpt2")
    assert "no layer of this model has a size that allows it" in project.run("train", "base_model=odd", status=2).stderr
    assert "in another way" in project.run("train", "base_model=gpt2", "trainer.quantize_for=fp8", status=2).stderr
    save_model(tiny_model("mixtral", intermediate_size=48), project.folder / "experts")
    assert (
        "the size of these experts does not allow it"
        in project.run("plan", "base_model=experts", "trainer.quantize_for=int4", "--gpu=l4", status=2).stderr
    )
    assert "embedding or head" in project.run("train", "adapter.target_modules=[lm_head]", status=2).stderr
