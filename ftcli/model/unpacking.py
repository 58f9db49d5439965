"""Unpacks the weights of FP8 and MXFP4 checkpoints. Each value is its code times the scale of its block.

transformers' dequantiser is not used. It knows few spellings of a scale, and takes a block's size to be the matrix's
size over the number of scales, which is wrong when the last block is cut short.
"""

import math
import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ftcli.errors import InputError

Block = tuple[int, int]  # the rows and columns that share a scale
PACKED_KINDS = ("fp8", "mxfp4")
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)  # such a scale is 2 ** (byte - 127)
_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_MX_BLOCK = (1, 32)
_VALUES_AT_ONCE = 1 << 22
_ACTIVATION_SCALE = re.compile(r"[._]((input|output|activation|q|k|v|kv|prob)_scale|input_scale_ub|qscale_act)$")


@dataclass(frozen=True)
class PackedWeight:
    """Holds a weight's codes and scales, and unpacks them when transformers reads `weight[...].to(device, dtype)`."""

    codes: Tensor  # [..., rows, columns] in FP8, or with two FP4 columns in each byte
    scales: Tensor  # [..., blocks down, blocks across]
    block: Block
    is_transposed: bool = False  # the model holds it as [..., columns, rows]
    is_read_by_transformers: bool = True  # its dequantiser is known to give the same values

    def __getitem__(self, _: Any) -> "PackedWeight":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the weight. It is computed in fp32, a few rows at a time."""
        *stack, rows, columns = _unpacked_shape(self.codes)
        shape = (columns, rows) if self.is_transposed else (rows, columns)
        weight = torch.empty(*stack, *shape, dtype=dtype or torch.float32, device=device)
        block_of_row = torch.arange(rows, device=device) // self.block[0]
        block_of_column = torch.arange(columns, device=device) // self.block[1]
        step = max(1, _VALUES_AT_ONCE // columns)
        for index in product(*map(range, stack)):
            matrix = weight[index].T if self.is_transposed else weight[index]
            scales = _scale_values(self.scales[index]).to(device)
            for start in range(0, rows, step):
                chunk = slice(start, start + step)
                values = _code_values(self.codes[index][chunk].to(device))
                matrix[chunk] = values * scales[block_of_row[chunk]][:, block_of_column]
        return weight


def is_fp8(settings: dict[str, Any]) -> bool:
    """Returns whether a quantization_config describes FP8 weights that need only be multiplied by their scales."""
    method = settings.get("quant_method")
    if method == "modelopt":
        return settings.get("quant_algo") in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
    if method == "compressed-tensors":
        kinds = {(scheme.get("type"), scheme.get("num_bits")) for scheme in _weight_schemes(settings)}
        return kinds == {("float", 8)} and not settings.get("transform_config")  # which also rotates activations
    return method in ("fp8", "mxfp8", "fbgemm_fp8")


def with_packed_weights(
    tensors: dict[str, Tensor], settings: dict[str, Any], place: str
) -> dict[str, Tensor | PackedWeight]:
    """Returns the tensors with each pair of codes and scales as one weight. `place` names the model in errors."""
    joined: dict[str, Tensor | PackedWeight] = dict(tensors)
    for name, codes in tensors.items():
        if name.endswith("_blocks") and settings.get("quant_method") == "mxfp4":
            weight_name = name.removesuffix("_blocks")
            spellings = [f"{weight_name}_scales"]
        elif (codes.dtype in (*_FP8_TYPES, torch.int8) or f"{name}_scale_inv" in tensors) and is_fp8(settings):
            weight_name = name
            spellings = _scale_spellings(name)
        else:
            continue
        scale_name = next((spelling for spelling in spellings if spelling in tensors), None)
        if not scale_name:
            raise InputError(f"{place} has no scales for {name}.\n  Give a whole checkpoint, or the unquantised one.")
        scales = tensors[scale_name]
        weight = _fp8_weight(codes, scales, scale_name, settings) if name == weight_name else _mxfp4(codes, scales)
        if weight is None:
            cause = f"{place}: {scale_name}, {_described(scales)}, does not fit {name}, {_described(codes)}."
            raise InputError(f"{cause}\n  Check the block size in config.json, or give the unquantised checkpoint.")
        if name != weight_name and weight_name in tensors:
            raise InputError(f"{place} holds {weight_name} both whole and as {name}.\n  Remove one of the two.")
        del joined[name], joined[scale_name]
        joined[weight_name] = weight
    return joined


def only_serves_rounding(name: str, tensor: Tensor | PackedWeight) -> bool:
    """Returns whether a stored tensor is one that the weights do not need.

    That is a scale with which a server rounds activations to FP8, or a zero point that is zero.
    """
    if name.endswith("_zero_point") and isinstance(tensor, Tensor):
        return not tensor.float().any()
    return bool(_ACTIVATION_SCALE.search(name))


def _scale_spellings(name: str) -> list[str]:
    """Returns the names that a weight's scales may have. All multiply, even those that are called inverse."""
    layer = name.removesuffix(".weight")
    return [f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{layer}.scale", f"{layer}.qscale_weight"]


def _mxfp4(blocks: Tensor, scales: Tensor) -> PackedWeight | None:
    """Returns gpt-oss's stacked experts, which are stored as [experts, outputs, blocks, 16 bytes]."""
    if blocks.ndim != 4 or blocks.shape != (*scales.shape, 16) or {blocks.dtype, scales.dtype} != {torch.uint8}:
        return None
    return PackedWeight(blocks.flatten(2), scales, _MX_BLOCK, is_transposed=True)


def _fp8_weight(codes: Tensor, scales: Tensor, scale_name: str, settings: dict[str, Any]) -> PackedWeight | None:
    """Returns a weight of an FP8 checkpoint, or None unless its scales can be laid over it in exactly one way."""
    if codes.dtype == torch.float4_e2m1fn_x2:
        codes = codes.view(torch.int8)
    if codes.ndim < 2 or not (scales.is_floating_point() or scales.dtype in _EXPONENT_TYPES):
        return None
    *stack, rows, columns = _unpacked_shape(codes)
    if scales.numel() == 1 or scales.shape == codes.shape[:1]:  # for the whole tensor, or for each row or expert
        scales = scales.reshape(-1, *[1] * (codes.ndim - 1))
    elif settings["quant_method"] == "fbgemm_fp8" and stack:  # Llama 4's experts have their outputs in columns
        scales = scales.reshape(len(scales), 1, -1)
    if scales.ndim != codes.ndim or list(scales.shape[:-2]) not in (stack, [1] * len(stack)):
        return None

    def fitting(*blocks: Block) -> set[Block]:
        """Returns the blocks of which the matrix has as many as it has scales."""
        return {
            (min(height, rows), min(width, columns))
            for height, width in blocks
            if (math.ceil(rows / height), math.ceil(columns / width)) == scales.shape[-2:]
        }

    if codes.dtype == torch.int8:  # FP4, as DeepSeek-V4 has its experts
        blocks = fitting(_MX_BLOCK)
    else:
        blocks = fitting(*_declared_blocks(settings), (rows, columns), (1, columns), (rows, 1))
        if not blocks and scales.dtype in _EXPONENT_TYPES:
            blocks = fitting(_MX_BLOCK)
    if len(blocks) != 1:
        return None
    (block,) = blocks
    # transformers is known to read only a single matrix under DeepSeek's names, whose blocks divide it evenly.
    has_usual_names = settings["quant_method"] == "fp8" and scale_name.endswith(".weight_scale_inv")
    is_usual = has_usual_names and not stack and rows % block[0] == columns % block[1] == 0
    is_usual &= len(scales) == 1 or block[0] > 1  # a flat list of scales for rows would be misread
    return PackedWeight(codes, scales.expand(*stack, -1, -1), block, is_read_by_transformers=is_usual)


def _declared_blocks(settings: dict[str, Any]) -> list[Block]:
    """Returns the sizes of block that a quantization_config names."""
    default = (128, 128) if settings["quant_method"] == "fp8" else None
    sizes = [settings.get("weight_block_size", default)]
    for scheme in _weight_schemes(settings):
        sizes += [scheme.get("block_structure"), (1, scheme.get("group_size") or 0)]
    return [(size[0], size[1]) for size in sizes if isinstance(size, list | tuple) and len(size) == 2 and min(size) > 0]


def _weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns how each group of layers has its weights quantised, in the settings of compressed-tensors."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _unpacked_shape(codes: Tensor) -> tuple[int, ...]:
    if codes.is_floating_point():
        return codes.shape
    return (*codes.shape[:-1], 2 * codes.shape[-1])  # a byte holds two FP4 values


def _code_values(codes: Tensor) -> Tensor:
    if codes.is_floating_point():
        return codes.float()
    pairs = codes.view(torch.uint8).int()
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)  # the low half of a byte comes first
    return torch.tensor(_FP4_VALUES, device=codes.device)[nibbles]


def _scale_values(scales: Tensor) -> Tensor:
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.float()


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
