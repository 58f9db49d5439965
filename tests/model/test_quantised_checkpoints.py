"""A checkpoint that is published quantised trains as its dequantised twin does. The twins are unpacked by formula."""

import json

import pytest
import torch
from conftest import ftcli
from families import shrunk_model
from packed_checkpoints import FP8, KINDS, MTP, as_exponents, fp4_in_int8, fp8, integers, mxfp4, packed_and_twin
from safetensors.torch import load_file
from toys import assert_same_tensors, tiny_model
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from ftcli.errors import InputError
from ftcli.model.base import config_alone
from ftcli.model.checkpoint import load_report
from ftcli.model.heads import REWARD_HEAD
from ftcli.model.loading import load_model, load_weights
from ftcli.model.packed.weights import packed_weights
from ftcli.recipe.models import BaseModel


def loaded(folder, dtype=torch.float32, keeps_packed=False):
    return load_model(config_alone(BaseModel(name=str(folder))), dtype, keeps_packed=keeps_packed)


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
    "int4 rows": (llama, *integers(4, None, False)),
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
    small = loaded(tmp_path / "packed", dtype, keeps_packed=True)
    assert packed_weights(small)
    torch.testing.assert_close({name: x + 0 for name, x in small.state_dict().items()}, expected, rtol=0, atol=0)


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
        (integers(4, 32, True)[0], integers(4, 64, True)[1], "down_proj.weight are incomplete, or do not fit"),
        (integers(4, 32, True)[0], integers(4, 32, False)[1], "down_proj.weight are incomplete, or do not fit"),
        (*integers(3, 32, True), "not int4 or int8"),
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
    stays_packed = has_adapter and kind != "nf4"
    assert (
        f"{kind} weights stay quantised in memory" if stays_packed else f"as {kind}, and is held at full size"
    ) in said
    assert (results["packed"][0] < results["twin"][0]) == stays_packed
    assert results["packed"][1] == pytest.approx(results["twin"][1], 1e-5)
    assert_same_tensors(results["packed"][2], results["twin"][2])
    assert "quantization_config" not in (project.folder / "export-packed/config.json").read_text()
    assert (MTP in results["packed"][2]) == (kind == "fp8")
    card = (project.folder / "run-packed/model/README.md").read_text()
    assert ("may load another base" in card) == (kind in ("fp8", "int4") and has_adapter)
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
