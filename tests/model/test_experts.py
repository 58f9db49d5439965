"""LoRA on routed experts against stock peft, and the balancing loss against its formula."""

import copy
import json

import pytest
import torch
import yaml
from conftest import ftcli
from families import shrunk_model
from family_table import TRAINERS, RefusedError, Trial
from peft.tuners.lora import ParamWrapper
from toys import assert_same_tensors, save_model, stock_loss, tiny_model

from ftcli.model.expert_lora import expert_adapters
from ftcli.model.weight_roles import hidden_matrices
from tests.forward.test_families import assert_matches_stock, checked, with_lora


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h", "granitemoehybrid", "gemma4_text"])
@pytest.mark.slow_after(2)
def test_low_rank_products_equal_pefts_full_size_update(family, monkeypatch):
    stock = copy.deepcopy(model := with_lora(shrunk_model(family), experts=True))
    activate = ParamWrapper._activate_lora
    theirs = set(stock.modules())
    monkeypatch.setattr(ParamWrapper, "_activate_lora", lambda m, names: activate(m, names) if m in theirs else 1 / 0)
    scorer, report = checked(model)
    assert not report.faults and expert_adapters(model)
    assert_matches_stock(scorer, stock)


def test_muon_takes_each_experts_factors_apart():
    wrapper = expert_adapters(model := with_lora(tiny_model("qwen3_moe"), experts=True))[0]
    matrices = hidden_matrices(model)
    left, right, _ = wrapper.get_delta_factors("default")
    for weight, expected in ((wrapper.lora_B["default"].weight, left), (wrapper.lora_A["default"].weight, right)):
        parts = [weight.index_select(matrices[weight].axis, rows) for rows in matrices[weight].indices()]
        assert torch.equal(torch.stack(parts), expected)


@pytest.fixture
def mixture(project):
    project.recipe["base_model"] = str(save_model(tiny_model("mixtral"), project.folder / "base"))
    return project


def test_a_recipe_without_experts_is_told_their_share(mixture):
    model = tiny_model("mixtral")
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    said = mixture.run("train", "adapter.r=1", "trainer.max_steps=1").stderr
    assert f"experts, {experts / mixture.state()['parameters']:.0%} of the weights, have no adapter" in said


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["adapter.target_modules=[q_proj, gate_proj]"], "Write adapter.experts: true"),
        (["adapter.target_modules=[experts.down_proj]"], "Write adapter.experts: true"),
        (["adapter={experts: true, dropout: 0.1}"], "does not work on experts"),
        (["adapter={experts: true, modules_to_save: [experts]}"], "gets LoRA from adapter.experts"),
        (["adapter.experts=true", "base_model=DENSE"], "no routed experts"),
        (["adapter.r=2", "trainer.router_balancing=0.1"], "leaves frozen"),
        (["trainer.router_balancing=0.1", "base_model=DENSE"], "no routers"),
    ],
)
def test_keys_that_could_not_take_effect_are_errors(mixture, llama_folder, settings, words):
    settings = [one.replace("DENSE", str(llama_folder)) for one in settings]
    assert words in mixture.run("train", *settings, status=2).stderr


@pytest.mark.slow
def test_an_adapter_on_the_experts_alone_trains_and_is_continued(mixture):
    mixture.recipe["data"] |= {"eval": "rows.jsonl", "on_overlap": "keep"}
    mixture.run("train", "adapter={experts: true, target_modules: [gate_up_proj]}", "optimizer.learning_rate=0.01")
    first, last = mixture.metrics("eval")
    assert last["loss"] < first["loss"] - 0.05
    mixture.run("train", "adapter.path=run/model", "output_dir=more")
    assert mixture.metrics("eval", mixture.folder / "more")[0]["loss"] == pytest.approx(last["loss"], 1e-5)


def test_init_asks_for_the_experts(mixture, llama_folder):
    for name, expected in (("base", True), (llama_folder, None)):
        ftcli("init", "rows.jsonl", "--base-model", name, "--prompt", "text", "--completion", "category", "--overwrite")
        assert yaml.safe_load((mixture.folder / "rows.yaml").read_text())["adapter"].get("experts") is expected


def written_out(model, examples):
    """The balancing loss, and each expert's tokens, from one row at a time."""
    rows = [torch.tensor(sequence.ids).long()[None] for one in examples for sequence in one.sequences]
    by_row = [torch.stack(model.base_model(row, output_router_logits=True).router_logits) for row in rows]
    if model.config.model_type == "gemma4_text":  # it records the softmax's result
        by_row = [probabilities.log() for probabilities in by_row]
    logits = torch.cat(by_row, 1)  # [layers, tokens, experts]
    given = torch.zeros_like(logits).scatter(2, logits.topk(2).indices, 1)
    return (4 * (given.mean(1) * logits.softmax(-1).mean(1)).sum(1)).mean(), given.sum(1)


@pytest.mark.parametrize(
    ("family", "budget"),
    [("qwen3_moe", 4096), ("qwen3_moe", 1), ("gpt_oss", 150), ("qwen3_5_moe_text", 150), ("gemma4_text", 4096)],
)
@pytest.mark.slow_after(2)
def test_the_balancing_loss_is_that_of_the_whole_step(family, budget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = Trial(family, tmp_path)
    settings = [f"trainer.micro_batch_tokens={budget}", f"trainer.activation_checkpointing={budget == 150}"]
    examples = trial.train(*TRAINERS["sft"], "trainer.router_balancing=5", *settings)
    stock = trial.stock()
    balance, counts = written_out(stock, examples)
    (stock_loss(stock, examples) + 5 * balance).backward()
    (line,) = trial.project.metrics()
    assert line["router_loss"] == pytest.approx(balance.item(), 1e-5)
    assert line["max_expert_load"] == pytest.approx((counts.amax(1) / counts.mean(1)).max().item())
    assert line["idle_experts"] == (counts == 0).float().mean()
    trained = trial.stock(trial.project.output / "model")
    moved = {name: (p - trained.get_parameter(name)).detach() for name, p in stock.named_parameters()}
    assert_same_tensors(moved, {name: p.grad for name, p in stock.named_parameters()}, 1e-4)


@pytest.mark.slow
def test_routers_that_choose_among_more_than_the_experts_are_not_balanced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RefusedError, match="a logit for each expert"):
        Trial("longcat_flash", tmp_path).train(*TRAINERS["sft"], "trainer.router_balancing=0.1")


@pytest.mark.slow
def test_llama_4s_experts_are_adapted_through_peft_and_their_load_is_logged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = Trial("llama4_text", tmp_path)
    trial.check_export()
    assert "full-size copy" in trial.said and trial.project.metrics()[0]["max_expert_load"] >= 1
    assert json.loads((trial.project.output / "model/adapter_config.json").read_text())["target_parameters"]
