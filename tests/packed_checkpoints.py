"""Writes checkpoints that are published quantised, each with a twin that is unpacked by formula."""

import json
from itertools import product

import torch
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from families import shrunk_model
from safetensors.torch import load_file, save_file
from toys import save_model, tiny_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ftcli.model.quantised import correct_cpu_dequantising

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


def integers(bits, group, is_symmetric):
    """Returns what packs a projection with compressed-tensors' own compressor, and the settings for that."""
    shape = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = QuantizationArgs(num_bits=bits, type="int", symmetric=is_symmetric, **shape)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)

    def pack(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        groups = weight.unflatten(1, (-1, group or weight.shape[1]))
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), weights)
        tensors = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        stored = PackedQuantizationCompressor.compress(tensors, scheme)
        unpacked = PackedQuantizationCompressor.decompress(stored, scheme)["weight"]
        return {name.removesuffix("weight") + leaf: tensor for leaf, tensor in stored.items()}, unpacked

    groups = {"group_0": scheme.model_dump(mode="json")}
    return pack, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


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
    "int4": lambda folder: packed_and_twin(shrunk_model("qwen3_moe"), *integers(4, 16, True), folder),
    "nf4": in_nf4,
}
