"""A checkpoint that is published quantised trains as its dequantised twin does. The twins are unpacked by formula."""

import json
from itertools import product

import pytest
import torch
from conftest import ftcli
from families import shrunk_model
from safetensors.torch import load_file, save_file
from toys import assert_same_tensors, save_model, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from ftcli.errors import InputError
from ftcli.model.base import config_alone
from ftcli.model.checkpoint import load_report
from ftcli.model.heads import REWARD_HEAD
from ftcli.model.loading import load_model, load_weights
from ftcli.model.quantised import correct_cpu_dequantising
from ftcli.recipe.models import BaseModel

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


def fp8(block, spelling="{}_scale_inv", written=lambda scales: scales, beside=(), is_power_of_two=False):
    """Returns what packs a projection, with a random scale for each block. None in `block` is a whole side."""

    def pack(name, weight):
        if not name.endswith(("_proj.weight", "_proj", "_mqa.weight")):
            return None
        *stack, rows, columns = weight.shape
        height, width = block[0] or rows, block[1] or columns
        tops, lefts = range(0, rows, height), range(0, columns, width)
        scales = 2 ** (torch.rand(*stack, len(tops), len(lefts)) * 3 - 8)
        scales = 2 ** scales.log2().round() if is_power_of_two else scales
        codes = (torch.randn(weight.shape) * 8).to(torch.float8_e4m3fn)
        unpacked = codes.float()
        for (down, top), (across, left) in product(enumerate(tops), enumerate(lefts)):
            unpacked[..., top : top + height, left : left + width] *= scales[..., down, across, None, None]
        layer = name.removesuffix(".weight")
        stored = {name: codes, spelling.format(name, layer=layer): written(scales)}
        return stored | {f"{layer}.{leaf}": torch.zeros(1) for leaf in beside}, unpacked

    return pack


def as_exponents(scales):
    return (scales.log2() + 127).round().to(torch.uint8)


def fp4_in_int8(name, weight):
    """As DeepSeek-V4 has its experts."""
    if not name.endswith("up_proj.weight"):
        return None
    codes = torch.randint(16, weight.shape)
    exponents = torch.randint(121, 124, (len(weight), weight.shape[1] // 32))
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    stored = {name: pairs, name.replace(".weight", ".scale"): exponents.to(torch.uint8).view(torch.float8_e8m0fnu)}
    return stored, FP4[codes] * 2.0 ** (exponents.repeat_interleave(32, 1) - 127)


def packed_and_twin(model, pack, settings, folder, extra=None):
    packed, twin = (save_model(model, folder / name) for name in ("packed", "twin"))
    small, whole = {}, {}
    for name, weight in (load_file(twin / "model.safetensors") | (extra or {})).items():
        stored, whole[name] = pack(name, weight) or ({name: weight}, weight)
        small |= stored
    for tensors, home in ((small, packed), (whole, twin)):
        save_file({k: v.contiguous().clone() for k, v in tensors.items()}, home / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = settings
    (packed / "config.json").write_text(json.dumps(config))


def loaded(folder, dtype=torch.float32):
    return load_model(config_alone(BaseModel(name=str(folder))), dtype)


def in_nf4(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    whole = save_model(tiny_model(hidden_size=64), folder / "whole")
    save_model(model := AutoModelForCausalLM.from_pretrained(whole, quantization_config=settings), folder / "packed")
    correct_cpu_dequantising()  # or the twin has bitsandbytes' wrong weights, unless an earlier test has called it
    save_model(model.dequantize(torch.float32), folder / "twin")


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [24, 24]}
MTP = "mtp.layers.0.q_proj.weight"
KINDS = {
    "mxfp4": lambda folder: packed_and_twin(
        shrunk_model("gpt_oss", intermediate_size=32), mxfp4, {"quant_method": "mxfp4"}, folder
    ),
    "fp8": lambda folder: packed_and_twin(shrunk_model("qwen3_moe"), fp8((24, 24)), FP8, folder, {MTP: torch.eye(32)}),
    "nf4": in_nf4,
}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def llama():
    return tiny_model(num_hidden_layers=1, hidden_size=64, intermediate_size=192)


def with_codes_in_bf16(name, weight):
    if packed := fp8((128, 128))(name, weight):
        packed[0][name] = packed[0][name].bfloat16()
    return packed


def llama4():
    """Its experts are stored stacked, with their outputs in columns. Those of down_proj are square."""
    return shrunk_model("llama4", intermediate_size=32)


WHOLE, ROWS = (None, None), (1, None)
PLAIN_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
BLOCKS_OF_128 = FP8 | {"weight_block_size": [128, 128]}
LAYOUTS = {
    "per tensor": (llama, fp8(WHOLE, "{}_scale", torch.squeeze, ["input_scale"]), PLAIN_FP8),
    "192 rows": (llama, fp8((128, 128)), BLOCKS_OF_128),
    "576 rows": (lambda: shrunk_model("deepseek_v3", kv_lora_rank=568), fp8((128, 128)), BLOCKS_OF_128),
    "codes in bf16": (llama, with_codes_in_bf16, BLOCKS_OF_128),
    "per row": (llama, fp8(ROWS, "{}_scale", beside=["weight_zero_point"]), compressed(strategy="channel")),
    "flat rows": (llama, fp8(ROWS, "{}_scale", torch.flatten), {"quant_method": "fbgemm_fp8"}),
    "oblong blocks": (llama, fp8((128, 48), "{}_scale"), compressed(strategy="block", block_structure=[128, 48])),
    "groups": (llama, fp8((1, 48), "{}_scale"), compressed(strategy="group", group_size=48)),
    "modelopt": (
        llama,
        fp8(WHOLE, "{}_scale", torch.flatten, ["input_scale", "k_scale"]),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "mistral": (llama, fp8(WHOLE, "{layer}.qscale_weight", torch.squeeze, ["qscale_act"]), PLAIN_FP8),
    "mxfp8": (llama, fp8((1, 32), written=as_exponents, is_power_of_two=True), {"quant_method": "mxfp8"}),
    "fp4 among fp8": (llama, fp4_in_int8, BLOCKS_OF_128),
    "mxfp4": (lambda: shrunk_model("gpt_oss", intermediate_size=64), mxfp4, {"quant_method": "mxfp4"}),
    "stacked blocks": (llama4, fp8((24, 24)), FP8),
    "per expert": (llama4, fp8(WHOLE, "{}_scale", torch.flatten), PLAIN_FP8),
    "fbgemm's experts": (
        llama4,
        lambda name, weight: (
            fp8((None, 1), "{}_scale", lambda scales: scales.mT)(name, weight)
            if name.endswith("experts.down_proj")
            else None
        ),
        {"quant_method": "fbgemm_fp8"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow_after(8)
def test_each_weight_is_its_code_times_its_scale(tmp_path, layout):
    build, pack, settings = LAYOUTS[layout]
    packed_and_twin(model := build(), pack, settings, tmp_path)
    for dtype in (torch.float32, torch.bfloat16):
        expected = type(model).from_pretrained(tmp_path / "twin", dtype=dtype).state_dict()
        torch.testing.assert_close(loaded(tmp_path / "packed", dtype).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pack", "settings", "is_read"),
    [(fp8((32, 32)), FP8 | {"weight_block_size": [32, 32]}, True), (*LAYOUTS["192 rows"][1:], False)],
)
def test_the_card_is_told_whether_transformers_reads_the_base_rightly(tmp_path, pack, settings, is_read):
    packed_and_twin(llama(), pack, settings, tmp_path)
    ours, _ = load_weights(config_alone(BaseModel(name=str(tmp_path / "packed")), REWARD_HEAD), torch.float32)
    unpacking = FineGrainedFP8Config(dequantize=True)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "packed", quantization_config=unpacking)
    assert all(map(torch.equal, ours.model.parameters(), stock.model.parameters())) == is_read
    assert load_report(ours).is_read_by_transformers == is_read


@pytest.mark.parametrize(
    ("pack", "settings", "words"),
    [
        (fp8((48, 48)), BLOCKS_OF_128, r"down_proj.weight_scale_inv, float32 \[2, 4\], does not fit"),
        (fp8(WHOLE, "{}_factor"), PLAIN_FP8, "has no scales for .*down_proj.weight"),
        (fp8(WHOLE, "{}_scale"), None, "down_proj.weight as float8_e4m3fn, which its config.json does not explain"),
        (fp8(WHOLE, "{}_scale", beside=["pre_quant_scale"]), PLAIN_FP8, "pre_quant_scale.*would leave unused"),
        (fp8(ROWS, "{}_scale"), compressed(type="int"), "quantised as compressed-tensors"),
        (fp8(ROWS, "{}_scale"), compressed() | {"transform_config": {"config_groups": {}}}, "with transforms"),
        (fp8(ROWS, "{}_scale"), {"quant_method": "modelopt", "quant_algo": "NVFP4"}, r"modelopt \(NVFP4\)"),
    ],
)
def test_codes_whose_values_are_in_doubt_are_refused(tmp_path, pack, settings, words):
    packed_and_twin(llama(), pack, settings, tmp_path)
    with pytest.raises(InputError, match=words):
        loaded(tmp_path / "packed")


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
    assert (MTP in results["packed"][2]) == (kind == "fp8")
    card = (project.folder / "run-packed/model/README.md").read_text()
    assert ("transformers may misread" in card) == (kind == "fp8" and has_adapter)
    if kind == "fp8" and has_adapter:  # as an earlier release wrote it
        state = json.loads((path := project.folder / "run-packed/run.json").read_text())
        del state["recipe"]["base_model"]["unused_tensors"]
        path.write_text(json.dumps(state))
        assert "read its FP8 base wrongly" in ftcli("export", "run-packed").stderr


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
