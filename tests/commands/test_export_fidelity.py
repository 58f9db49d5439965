"""A saved model keeps the tuning in a narrower type, and all that its base had."""

import json
import os
import stat

import pytest
import torch
from conftest import ftcli
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from toys import CHATML, EOS, multimodal, qwen3_5, save_model, tiny_model, toy_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from ftcli import export
from ftcli.model import export as saving
from ftcli.model.stochastic import round_stochastically

IDS = torch.arange(4, 304)[None]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}  # enough weights to average over
SMALL_STEP = "optimizer={schedule: constant, warmup: 0, learning_rate: 5e-5}"  # well under bf16's spacing here


@pytest.fixture
def train(project):
    def train(model, *overrides):
        if model is not None:
            save_model(model, project.folder / "base")
        return project.run("train", "base_model=base", "trainer.max_steps=2", *overrides)

    return train


@torch.no_grad()
def log_probs(model):
    return model(input_ids=IDS).logits.double().log_softmax(-1)


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def share_kept(exact, rounded):
    before = log_probs(in_fp32("base"))
    tuning, kept = log_probs(exact) - before, log_probs(in_fp32(rounded)) - before
    return float((kept * tuning).sum() / tuning.square().sum())


def test_an_update_far_under_the_spacing_keeps_its_mean():
    moved = torch.full((1_000_000,), 1.001)
    assert moved.bfloat16().double().mean() == 1
    assert round_stochastically(moved, torch.bfloat16, 0).double().mean() == pytest.approx(1.001, abs=1e-5)


@given(st.integers(0, 2**32 - 1), st.sampled_from([torch.bfloat16, torch.float16]), st.integers(-30, 10))
def test_rounding_is_seeded_takes_a_neighbour_and_leaves_exact_values(seed, dtype, power):
    weights = torch.randn(7, 9, generator=torch.Generator().manual_seed(seed)).T * 2.0**power
    rounded = round_stochastically(weights, dtype, seed)
    below, above = (torch.nextafter(rounded, torch.tensor(end, dtype=dtype)) for end in (-torch.inf, torch.inf))
    assert ((below < weights) & (weights < above)).all()
    assert torch.equal(rounded, round_stochastically(weights, dtype, seed))
    assert torch.equal(rounded, round_stochastically(rounded.float(), dtype, seed + 1))


def test_a_bf16_export_keeps_a_small_update_and_says_how_much(train, monkeypatch):
    train(tiny_model(**WIDE).bfloat16(), "adapter={r: 4, target_modules: [v_proj, down_proj]}", SMALL_STEP)
    result = ftcli("export", "run", "--dtype", "bf16", "--json")
    exact = PeftModel.from_pretrained(in_fp32("base"), "run/model")
    assert share_kept(exact, "run/export") == pytest.approx(1, abs=0.1)
    assert json.loads(result.stdout)["kept"] == pytest.approx(1, abs=0.1) and "keeps only" not in result.stderr
    base, merged = load_file("base/model.safetensors"), load_file("run/export/model.safetensors")
    changed = {name.split(".")[-2] for name in base if not torch.equal(base[name], merged[name])}
    assert changed == {"v_proj", "down_proj"}

    monkeypatch.setattr(saving, "round_stochastically", lambda weights, dtype, seed: weights.to(dtype))
    result = ftcli("export", "run", "--dtype", "bf16", "-o", "nearest")
    assert share_kept(exact, "nearest") < 0.6
    assert "keeps only" in result.stderr and "% of the tuning" in result.stdout


def test_by_default_an_export_that_would_lose_the_tuning_is_written_in_fp32(train, monkeypatch):
    train(tiny_model(**WIDE).bfloat16(), "adapter.r=4", "trainer.precision=bf16")
    measured = iter([0.5, 1.0])
    monkeypatch.setattr("ftcli.commands.export.weights.share_kept", lambda *_: next(measured))
    result = ftcli("export", "run", "--json")
    assert json.loads(result.stdout)["dtype"] == "fp32" and "warning" not in result.stderr
    assert AutoModelForCausalLM.from_pretrained("run/export").dtype == torch.float32


@pytest.mark.slow
def test_a_full_fine_tune_keeps_it_in_its_model_folder_and_in_an_export(train):
    train(tiny_model(**WIDE).bfloat16(), SMALL_STEP, "trainer.save_dtype=bf16")
    train(None, SMALL_STEP, "output_dir=exact", "trainer.save_dtype=fp32")
    assert export("exact", dtype="bf16")["kept"] == pytest.approx(1, abs=0.1)
    for folder in ("run/model", "exact/export"):
        assert share_kept(in_fp32("exact/model"), folder) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("adapter", ["adapter.r=4", "adapter=null"])
@pytest.mark.slow_after(1)
def test_what_the_base_had_and_was_not_loaded_is_carried_over(project, train, adapter):
    base = save_model(tiny_model(), project.folder / "base")
    extra = {"mtp.fc.weight": torch.randn(4, 4), "model.layers.2.eh_proj.weight": torch.randn(3).bfloat16()}
    save_file(load_file(base / "model.safetensors") | extra, base / "model.safetensors", {"format": "pt"})
    files = {"tokenizer.model": "pieces", "preprocessor_config.json": '{"size": 3}', "LICENSE": "terms"}
    for name, text in files.items():
        (base / name).write_text(text)
    train(None, adapter)
    export("run")
    saved = load_file("run/export/model.safetensors")
    assert all(torch.equal(saved[name], tensor) and saved[name].dtype == tensor.dtype for name, tensor in extra.items())
    assert {name: (project.output / "export" / name).read_text() for name in files} == files


@pytest.mark.slow
def test_a_qlora_export_leaves_the_vision_tower_as_it_was(train):
    train(multimodal("gemma3"), "adapter.r=4", "base_model.quantization=nf4")
    export("run")
    base, merged = load_file("base/model.safetensors"), load_file("run/export/model.safetensors")
    tower = [name for name in base if "vision_tower" in name or "projector" in name]
    assert len(tower) > 10 and all(torch.equal(base[name], merged[name]) for name in tower)


def test_a_template_in_the_processors_file_is_used_and_exported(project, train):
    base = save_model(tiny_model(), project.folder / "base", toy_tokenizer(template=None))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "six" + CHATML}))
    train(None)
    assert AutoTokenizer.from_pretrained(export("run")["folder"]).chat_template == "six" + CHATML


def test_weights_get_the_permissions_of_the_umask(project, train):
    before = os.umask(0o027)
    try:
        train(tiny_model(), "adapter.r=4")
        export("run")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in project.output.rglob("*.safetensors")]
    assert modes == [0o640] * 2


@pytest.mark.slow
def test_dora_trains_on_a_tied_embedding_with_a_zero_row(project, train):
    model = tiny_model(tie_word_embeddings=True)
    assert not model.lm_head.weight[EOS].any()  # the padding token's
    train(model, "adapter={dora: true, target_modules: [lm_head, v_proj]}", "optimizer.learning_rate=1e-2")
    assert export("run")["difference"] < 1e-4
    assert all(tensor.isfinite().all() for tensor in load_file("run/export/model.safetensors").values())


@pytest.mark.parametrize("more", ["adapter.dora=false", "preprocessing.new_special_tokens=[parcel]"])
@pytest.mark.slow
def test_an_adapter_on_a_multimodal_checkpoint_is_never_loaded_as_nothing(train, more):
    train(qwen3_5(), "adapter.r=4", "optimizer.learning_rate=1e-2", more)
    merged = AutoModelForImageTextToText.from_pretrained(export("run")["folder"])
    assert (log_probs(merged) - log_probs(in_fp32("base"))).abs().max() > 0.1
    assert (log_probs(merged) - log_probs(AutoPeftModelForCausalLM.from_pretrained("run/model"))).abs().max() < 1e-3
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(in_fp32("base"), "run/model")  # the text part alone


def theirs(model, folder, **options):
    """An adapter that peft itself has saved."""
    adapted = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **options))
    adapted.save_pretrained(folder)
    return log_probs(adapted)


def continued(train):
    train(None, "adapter.path=theirs", "optimizer.learning_rate=0")
    return log_probs(AutoPeftModelForCausalLM.from_pretrained("run/model"))


@pytest.mark.parametrize("old_name", ["language_model.model.layers", "model.layers"])
@pytest.mark.slow_after(1)
def test_a_gemma_3_adapter_with_another_versions_names_is_continued(project, train, old_name):
    save_model(multimodal("gemma3"), project.folder / "base")
    name = "model.language_model.layers"
    targets = [f"{name}.{layer}.self_attn.q_proj" for layer in (0, 1)]
    expected = theirs(in_fp32("base"), "theirs", target_modules=targets, alpha_pattern={targets[0]: 3})
    config, weights = project.folder / "theirs/adapter_config.json", "theirs/adapter_model.safetensors"
    config.write_text(config.read_text().replace(name, old_name))
    save_file({key.replace(name, old_name): value.clone() for key, value in load_file(weights).items()}, weights)
    assert (continued(train) - expected).abs().max() < 1e-4


@pytest.mark.slow
def test_an_adapter_from_the_text_part_alone_is_continued(project, train):
    save_model(qwen3_5(), project.folder / "base")
    expected = theirs(in_fp32("base"), "theirs", target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    assert (continued(train) - expected).abs().max() < 1e-4
