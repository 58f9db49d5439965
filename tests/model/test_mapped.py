"""A model whose weights stay in files computes, and is exported, as one that is whole in memory in fp32."""

import errno
import json
from pathlib import Path

import pytest
import torch
from conftest import ftcli
from peft import PeftModel
from safetensors.torch import load_file, save_file
from toys import save_model, tiny_model
from transformers import AutoModelForCausalLM

from ftcli import export
from ftcli.model import mapped, scratch
from ftcli.model.base import open_base
from ftcli.recipe.models import BaseModel

IDS = torch.arange(4, 64)[None]
LARGE = {"hidden_size": 512, "intermediate_size": 1024, "initializer_range": 0.03}  # weights that get files
TRAIN = ["base_model=base", "trainer.max_steps=2", "optimizer={schedule: constant, learning_rate: 1e-2}"]


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def weights_in(folder):
    return {name: tensor for path in Path(folder).glob("*.safetensors") for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("family", ["mixtral", "gemma3_text", "gpt2", "mamba"])
@pytest.mark.slow_after(2)
def test_its_logits_are_those_in_fp32_and_no_large_weight_is_in_memory(tmp_path, family, monkeypatch):
    monkeypatch.setattr(mapped, "_WIDE_IN_MEMORY", scratch.SMALL)
    folder = save_model(tiny_model(family, **LARGE).bfloat16(), tmp_path / "base")
    weights = load_file(folder / "model.safetensors")
    name = max((name for name in weights if ".1." in name), key=lambda name: weights[name].numel())
    weights[name] = weights[name].float() * 1.001  # one that bf16 cannot hold
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "model.safetensors")
    model = mapped.load_mapped(open_base(BaseModel(name=str(folder))), torch.bfloat16, scratch.Scratch(tmp_path))
    with torch.no_grad():
        assert torch.allclose(model(IDS).logits, in_fp32(folder)(IDS).logits, atol=1e-5)
    large = [weight for weight in model.parameters() if weight.nbytes >= scratch.SMALL]
    assert len(large) > 2 and all(map(scratch.is_in_a_file, large))
    assert torch.bfloat16 in {weight.dtype for weight in large}
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("family", "adapter"), [("qwen3_moe", "{r: 2, experts: true}"), ("llama", "{dora: true}")])
@pytest.mark.slow_after(1)
def test_shards_hold_what_peft_and_transformers_would_merge_and_save(project, family, adapter):
    save_model(tiny_model(family, **LARGE).bfloat16(), project.folder / "base")
    before = Path("base/model.safetensors").read_bytes()
    project.run("train", *TRAIN, f"adapter={adapter}")
    export("run", shard_size="3MB")
    PeftModel.from_pretrained(in_fp32("base"), "run/model").merge_and_unload().save_pretrained("stock")
    ours, theirs = weights_in("run/export"), weights_in("stock")
    assert ours.keys() == theirs.keys() and all(torch.allclose(ours[name], theirs[name], atol=1e-6) for name in ours)
    index = json.loads(Path("run/export/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == ours.keys() and len(set(index["weight_map"].values())) > 2
    assert all(path.stat().st_size < 3.01e6 for path in Path("run/export").glob("*.safetensors"))
    assert Path("base/model.safetensors").read_bytes() == before


@pytest.mark.slow
def test_a_checkpoint_of_every_weight_is_not_rounded_to_its_bases_type(project):
    save_model(tiny_model().bfloat16(), project.folder / "base")
    project.run("train", *TRAIN, "trainer.save_dtype=fp32", "trainer.save_every=2")
    ours, theirs = weights_in(export("run/checkpoints/step-2")["folder"]), weights_in("run/model")
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.slow
def test_qlora_in_bf16_on_a_scaled_embedding_exports_in_fp32(project):
    save_model(tiny_model("gemma3_text", hidden_size=192).bfloat16(), project.folder / "base")
    project.run("train", *TRAIN, "adapter.r=2", "base_model.quantization=nf4", "trainer.precision=bf16")
    assert export("run", dtype="fp32")["difference"] < 1e-4


def test_an_adapter_alone_is_plain_lora_with_the_same_logits(project):
    save_model(tiny_model(), project.folder / "base")
    project.run("train", *TRAIN, "adapter={r: 4, rslora: true}")
    result = export("run", adapter_only=True)
    ours, theirs = (PeftModel.from_pretrained(in_fp32("base"), folder) for folder in ("run/export", "run/model"))
    assert torch.allclose(ours(IDS).logits, theirs(IDS).logits, atol=1e-5)
    assert not ours.peft_config["default"].use_rslora and "--lora-modules run=run/export" in result["serve"][0]
    project.run("train", *TRAIN, "adapter.dora=true", "output_dir=dora")
    assert "is DoRA" in ftcli("export", "dora", "--adapter-only", status=2).stderr


def test_a_full_disk_leaves_nothing(project, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.run("train", "trainer.max_steps=1")
    monkeypatch.setattr(scratch.Scratch, "copy", full)
    assert "No space left" in ftcli("export", "run", status=1).stderr
    assert not list(project.output.glob("*export*"))
