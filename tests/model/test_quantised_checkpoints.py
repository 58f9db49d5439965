"""A checkpoint that is published quantised trains as its dequantised twin does. The twins are unpacked by formula."""

import json

import pytest
import torch
from conftest import ftcli
from families import shrunk_model
from safetensors.torch import load_file, save_file
from toys import assert_same_tensors, save_model, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mxfp4(name, weight):
    """Random codes, two in a byte, with a power of two for each 32 inputs."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    scales = torch.randint(121, 124, codes.shape[:-1])
    stored = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": scales}
    unpacked = FP4[codes] * 2.0 ** (scales[..., None] - 127)
    return {key: value.to(torch.uint8) for key, value in stored.items()}, unpacked.flatten(2).mT


def fp8(name, weight):
    """With a scale for each block of 16 x 16."""
    if not name.endswith("_proj.weight"):
        return None
    scales = 2.0 ** torch.randint(-8, -5, (len(weight) // 16, weight.shape[1] // 16))
    each = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def packed_and_twin(model, pack, settings, folder):
    packed, twin = (save_model(model, folder / name) for name in ("packed", "twin"))
    small, whole = {}, {}
    for name, weight in load_file(twin / "model.safetensors").items():
        stored, whole[name] = pack(name, weight) or ({name: weight}, weight)
        small |= stored
    for tensors, home in ((small, packed), (whole, twin)):
        save_file({k: v.contiguous() for k, v in tensors.items()}, home / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_nf4(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    whole = save_model(tiny_model(hidden_size=64), folder / "whole")
    save_model(model := AutoModelForCausalLM.from_pretrained(whole, quantization_config=settings), folder / "packed")
    save_model(model.dequantize(torch.float32), folder / "twin")


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
KINDS = {
    "mxfp4": lambda folder: packed_and_twin(
        shrunk_model("gpt_oss", intermediate_size=32), mxfp4, {"quant_method": "mxfp4"}, folder
    ),
    "fp8": lambda folder: packed_and_twin(shrunk_model("qwen3_moe"), fp8, FP8, folder),
    "nf4": in_nf4,
}


@pytest.mark.parametrize("has_adapter", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_after(1)
def test_it_trains_and_exports_as_its_twin(project, kind, has_adapter):
    KINDS[kind](project.folder)
    project.recipe["adapter"] = {"r": 2, "experts": kind != "nf4"} if has_adapter else None
    project.recipe["optimizer"] = {"type": "sgd", "learning_rate": 0.05}
    results = {}
    for name in ("twin", "packed"):
        said = project.run("train", f"base_model={name}", f"output_dir=run-{name}").stderr
        ftcli("export", f"run-{name}", "-o", f"export-{name}", "--dtype", "fp32")
        memory = json.loads((project.folder / f"run-{name}/run.json").read_text())["memory"]["weights"]
        losses = [line["loss"] for line in project.metrics(output=project.folder / f"run-{name}")]
        results[name] = memory, losses, load_file(f"export-{name}/model.safetensors")
    assert f"quantised as {kind}, and is held at full size" in said
    assert results["packed"][0] == results["twin"][0]
    assert results["packed"][1] == pytest.approx(results["twin"][1], 1e-5)
    assert_same_tensors(results["packed"][2], results["twin"][2])
    assert "quantization_config" not in (project.folder / "export-packed/config.json").read_text()


@pytest.mark.parametrize(
    ("method", "key", "words"),
    [("gptq", None, "unquantised checkpoint"), ("fp8", "nf4", "Remove base_model.quantization")],
)
def test_what_cannot_be_loaded_is_refused(project, method, key, words):
    packed_and_twin(tiny_model(), lambda *_: None, {"quant_method": method}, project.folder)
    project.recipe |= {"base_model": {"name": "packed", "quantization": key}, "adapter": {"r": 2}}
    assert words in project.run("train", status=2).stderr


@pytest.mark.slow
def test_qlora_on_a_mixture_says_and_plans_that_experts_stay_whole(project):
    model = tiny_model("mixtral", hidden_size=64)
    project.recipe["base_model"] = {"name": str(save_model(model, project.folder / "base")), "quantization": "nf4"}
    assert "are not quantised" in project.run("train", "adapter.experts=true").stderr
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    assert project.state()["memory"]["weights"] > 4 * experts
