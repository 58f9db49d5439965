"""Each tensor of a checkpoint is loaded, carried or known to hold nothing, and each of the model's is in it."""

import json

import pytest
import torch
from families import shrunk_model
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from toys import multimodal, save_model, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM

from ftcli import export
from ftcli.errors import InputError
from ftcli.model.adapter import continue_lora
from ftcli.model.base import config_alone
from ftcli.model.checkpoint import load_report
from ftcli.model.heads import REWARD_HEAD
from ftcli.model.loading import load_dequantised, load_model, load_weights
from ftcli.model.mapped import load_mapped
from ftcli.model.rank_shards import load_rank_shards
from ftcli.model.scratch import Scratch
from ftcli.recipe.models import BaseModel, ContinuedLora

BIAS = "model.layers.0.self_attn.q_proj.bias"
NORM = "model.norm.weight"


def changed(model, folder, tensors=None, **settings):
    """Saves the model with other tensors and settings. A tensor that is None is left out."""
    model.save_pretrained(folder)
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    kept = {name: tensor.clone() for name, tensor in stored.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def base_in(folder, head=None, quantization=None):
    return config_alone(BaseModel(name=str(folder), quantization=quantization), head)


def loaded(folder, **options):
    return load_model(base_in(folder, **options), torch.float32)


PATHS = {
    "reward head": lambda folder: loaded(folder, head=REWARD_HEAD),
    "qlora": lambda folder: loaded(folder, quantization="nf4"),
    "merging qlora": lambda folder: load_dequantised(base_in(folder, None, "int8"), torch.float32, torch.float32),
    "shards": lambda folder: load_rank_shards(base_in(folder), torch.float32, lambda _: slice(0, 4)),
    "export": lambda folder: load_mapped(base_in(folder), torch.float32, Scratch(folder)),
}


@pytest.mark.parametrize("path", PATHS)
def test_every_way_of_loading_names_an_unused_tensor(tmp_path, path):
    with pytest.raises(InputError, match=f"holds {BIAS}, which Llama.* would leave unused"):
        PATHS[path](changed(tiny_model(), tmp_path, {BIAS: torch.ones(32)}))


def test_train_refuses_it_before_any_step(project):
    changed(model := tiny_model(), save_model(model, project.folder / "base"), {"v_head.weight": torch.ones(3)})
    assert "holds v_head.weight" in project.run("train", "base_model=base", status=2).stderr


def test_it_can_be_carried_as_it_is_for_a_run_of_an_earlier_release(project):
    changed(model := tiny_model(), save_model(model, project.folder / "base"), {"v_head.weight": torch.ones(3)})
    project.run("train", "base_model={name: base, unused_tensors: carry}", "trainer.max_steps=1")
    state = project.state()
    del state["recipe"]["base_model"]["unused_tensors"]
    (project.output / "run.json").write_text(json.dumps(state))
    export("run")
    assert load_file("run/export/model.safetensors")["v_head.weight"].tolist() == [1, 1, 1]


def test_a_stale_file_beside_newer_shards_is_refused(tmp_path):
    (model := tiny_model()).save_pretrained(tmp_path / "old")
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    (tmp_path / "old/model.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=f"{NORM} in two files"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({}, {"num_hidden_layers": 1}, "holds model.layers.1.input_layernorm.weight.* more, which"),
        ({NORM: None}, {}, f"has no weights for {NORM}"),
        ({NORM: torch.ones(5)}, {}, rf"{NORM} of shape \[5\], and the model needs \[32\]"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, {}, f"{NORM} as int8"),
        ({"norm.weight": torch.zeros(32)}, {}, f"both {NORM} and norm.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tmp_path, tensors, settings, words):
    with pytest.raises(InputError, match=words):
        loaded(changed(tiny_model(), tmp_path, tensors, **settings))


def test_a_lost_expert_is_named(tmp_path):
    lost = {"model.layers.0.block_sparse_moe.experts.1.w1.weight": None}
    with pytest.raises(InputError, match=r"cannot be assembled into model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        loaded(changed(tiny_model("mixtral"), tmp_path, lost))


@pytest.mark.parametrize(("settings", "lost"), [({"load_in_8bit": True}, "SCB"), ({"load_in_4bit": True}, "absmax")])
def test_the_scales_of_bitsandbytes_cannot_be_lost(tmp_path, settings, lost):
    tiny_model(hidden_size=64).save_pretrained(tmp_path / "whole")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=BitsAndBytesConfig(**settings))
    loaded(folder := changed(model, tmp_path / "packed"))
    name = min(name for name in load_file(folder / "model.safetensors") if name.endswith(lost))
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.down_proj"):
        loaded(changed(model, folder, {name: None}))


def test_a_missing_weight_that_the_class_keeps_quiet_about_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "_keys_to_ignore_on_load_missing", ["lm_head"])
    with pytest.raises(InputError, match=r"no weights for lm_head\.weight"):
        loaded(changed(tiny_model(tie_word_embeddings=False), tmp_path, {"lm_head.weight": None}))


def test_a_reward_model_that_lost_its_head_does_not_get_a_random_one(tmp_path):
    with pytest.raises(InputError, match=r"no weights for score\.weight"):
        loaded(changed(tiny_model(), tmp_path, architectures=["LlamaForSequenceClassification"]), head=REWARD_HEAD)


def test_two_files_cannot_disagree(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="30KB")
    first = min(tmp_path.glob("*.safetensors"))
    save_file(load_file(first) | {NORM: torch.zeros(32)}, first, {"format": "pt"})
    with pytest.raises(InputError, match=f"{NORM} in two files"):
        loaded(tmp_path)


def test_an_adapter_beside_the_weights_is_not_applied_in_silence(tmp_path):
    get_peft_model(tiny_model(), LoraConfig()).save_pretrained(changed(tiny_model(), tmp_path))
    with pytest.raises(InputError, match="holds an adapter as well"):
        loaded(tmp_path)


def test_an_adapters_module_that_its_config_leaves_out_is_named(tmp_path):
    folder = changed(tiny_model(), tmp_path / "base")
    get_peft_model(tiny_model(), LoraConfig()).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.model.norm.modules_to_save.weight": torch.zeros(32)}, file)
    with pytest.raises(InputError, match=r"does not fit .*norm\.modules_to_save\.weight"):
        continue_lora(loaded(folder), base_in(folder), ContinuedLora(path=tmp_path), [])


@pytest.mark.parametrize(
    ("family", "empty", "carried", "settings"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq"], ["mtp.fc.weight"], {}),
        ("llama", [], ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"], {}),
        ("llama", [], ["model.layers.2.mlp.up_proj.weight"], {"num_nextn_predict_layers": 1}),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"], [], {}),
        ("gpt_bigcode", ["transformer.bias"], [], {}),
        ("qwen3_5_text", [], ["model.visual.merger.norm.weight"], {}),
    ],
)
def test_old_buffers_are_dropped_and_parts_for_other_uses_are_carried(tmp_path, family, empty, carried, settings):
    model = tiny_model() if family == "llama" else shrunk_model(family)
    found = loaded(changed(model, tmp_path, dict.fromkeys(empty + carried, torch.ones(2)), **settings))
    assert sorted(load_report(found).carried) == carried
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("build", [lambda: shrunk_model("gpt_neox"), lambda: multimodal("gemma3")])
def test_a_reward_head_takes_the_place_of_the_language_models(tmp_path, build):
    save_model(model := build(), tmp_path)
    scorer, has_new_head = load_weights(base_in(tmp_path, head=REWARD_HEAD), torch.float32)
    assert has_new_head
    torch.testing.assert_close(scorer.base_model.state_dict(), model.base_model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_in_torchs_format_is_accounted_for_too(tmp_path):
    (changed(model := tiny_model(), tmp_path) / "model.safetensors").unlink()
    twice = {"norm.weight": model.model.norm.weight, "mtp.fc.weight": torch.ones(2)}
    torch.save(model.state_dict() | twice, tmp_path / "pytorch_model.bin")
    found = loaded(tmp_path)
    assert list(load_report(found).carried) == ["mtp.fc.weight"]
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
