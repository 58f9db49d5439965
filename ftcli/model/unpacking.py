"""Reads the weights of FP8, MXFP4 and int4 checkpoints. Each value is its code times the scale of its block.

transformers' dequantiser is not used. It knows few spellings of a scale, and takes a block's size to be the matrix's
size over the number of scales, which is wrong when the last block is cut short.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftcli.errors import InputError
from ftcli.model.packed.packing import FP4, INT4, Packing
from ftcli.model.packed.tensor import PackedTensor

Block = tuple[int, int]  # the rows and columns that share a scale
INTEGER_KINDS = ("int4", "w8a16")  # of compressed-tensors
PACKED_KINDS = ("fp8", "mxfp4", *INTEGER_KINDS)
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)  # such a scale is 2 ** (byte - 127)
_MX_BLOCK = (1, 32)
_ACTIVATION_SCALE = re.compile(r"[._]((input|output|activation|q|k|v|kv|prob)_scale|input_scale_ub|qscale_act)$")


@dataclass(frozen=True)
class PackedWeight:
    """Holds a weight's codes and scales in their file, until transformers reads `weight[...].to(device, dtype)`."""

    codes: Tensor  # [..., rows, any]
    code: str  # what they are, as a Packing names it
    columns: int
    scales: Tensor  # [..., blocks down, blocks across]
    block: Block
    zeros: Tensor | None = None  # of the scales' shape
    is_transposed: bool = False  # the model holds it as [..., columns, rows]
    is_read_by_transformers: bool = True  # its dequantiser is known to give the same values
    stays_packed: bool = False

    def __getitem__(self, _: Any) -> "PackedWeight":
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the weight on the device: as a PackedTensor if it stays packed, and else unpacked."""
        height, width = self.block
        scales = self.scales.view(torch.float8_e8m0fnu) if self.scales.dtype == torch.uint8 else self.scales
        if width == 1 and height > 1 and self.code != FP4:  # a scale for each column
            across = self.codes.mT, self.code, self.codes.shape[-2], scales.mT, (1, height)
            return PackedWeight(*across, is_transposed=True, stays_packed=self.stays_packed).to(device, dtype)
        if self.code == INT4:
            width += -width % 8  # a row that is one group ends with a whole word
        packing = Packing(self.code, self.columns, width, scales.dtype, self.zeros is not None)
        block_of_row = torch.arange(self.codes.shape[-2]) // height
        zeros = None if self.zeros is None else self.zeros[..., block_of_row, :]
        rows = packing.join(self.codes, scales[..., block_of_row, :], zeros).to(device)
        weight = PackedTensor(rows, packing, dtype or torch.float32, self.is_transposed)
        return weight if self.stays_packed else weight.unpacked()


def integer_kind(settings: dict[str, Any]) -> str | None:
    """Returns int4 or w8a16 for a compressed-tensors config whose integers need only their scales and zero points."""
    if settings.get("quant_method") != "compressed-tensors" or settings.get("format") != "pack-quantized":
        return None
    schemes = _weight_schemes(settings)
    is_reordered = any(scheme.get("actorder") in (True, "group", "dynamic") for scheme in schemes)
    kinds = {(scheme.get("type"), scheme.get("num_bits")) for scheme in schemes}
    if is_reordered or settings.get("transform_config") or not kinds or not kinds <= {("int", 4), ("int", 8)}:
        return None
    return "int4" if ("int", 4) in kinds else "w8a16"


def is_fp8(settings: dict[str, Any]) -> bool:
    """Returns whether a quantization_config describes FP8 weights that need only be multiplied by their scales."""
    method = settings.get("quant_method")
    if method == "modelopt":
        return settings.get("quant_algo") in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")
    if method == "compressed-tensors":
        kinds = {(scheme.get("type"), scheme.get("num_bits")) for scheme in _weight_schemes(settings)}
        return kinds == {("float", 8)} and not settings.get("transform_config")  # which also rotates activations
    return method in ("fp8", "mxfp8", "fbgemm_fp8")


def bytes_per_weight(settings: dict[str, Any]) -> float:
    """Returns the memory that a weight of such a checkpoint takes, with its share of the scales."""
    if settings["quant_method"] == "mxfp4":
        return 0.5 + 1 / 32
    schemes = _weight_schemes(settings)
    code_bytes = max((scheme["num_bits"] / 8 for scheme in schemes), default=1)
    scale_bytes = 4 if is_fp8(settings) else 2 + any(not scheme.get("symmetric", True) for scheme in schemes)
    group = min((width for _, width in _declared_blocks(settings)), default=math.inf)
    return float(code_bytes + scale_bytes / group)


def with_packed_weights(
    tensors: dict[str, Tensor], settings: dict[str, Any], place: str
) -> dict[str, Tensor | PackedWeight]:
    """Returns the tensors with each pair of codes and scales as one weight. `place` names the model in errors."""
    if integer_kind(settings):
        return _with_integer_weights(tensors, settings, place)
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


def _with_integer_weights(
    tensors: dict[str, Tensor], settings: dict[str, Any], place: str
) -> dict[str, Tensor | PackedWeight]:
    """Joins the tensors that compressed-tensors stores for each layer: its words, shape, scales and zero points."""
    joined: dict[str, Tensor | PackedWeight] = dict(tensors)
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("weight_packed")]:
        parts = [f"{name}_{part}" for part in ("packed", "shape", "scale", "zero_point")]
        words, shape, scales, zeros = map(tensors.get, parts)
        weight = None
        if words is not None and shape is not None and scales is not None and name not in tensors:
            weight = _integer_weight(words, shape.tolist(), scales, zeros, settings)
        if weight is None:
            cause = f"{place}: the tensors of {name} are incomplete, or do not fit its quantization_config."
            raise InputError(f"{cause}\n  Give a whole checkpoint, or the unquantised one.")
        for part in parts:
            joined.pop(part, None)
        joined[name] = weight
    return joined


def _integer_weight(
    words: Tensor, shape: list[int], scales: Tensor, zeros: Tensor | None, settings: dict[str, Any]
) -> PackedWeight | None:
    """Returns a weight whose integers are packed in int32 words, or None unless exactly one scheme describes it."""
    from compressed_tensors.compressors import unpack_from_int32

    if words.dtype != torch.int32 or words.ndim != 2 or len(shape) != 2 or shape[0] != len(words):
        return None
    rows, columns = shape
    fitting = set()
    for scheme in _weight_schemes(settings):
        bits = scheme["num_bits"]
        group = scheme.get("group_size") or -1
        group = columns if group < 0 else min(group, columns)
        has_shapes = (*scales.shape, words.shape[1]) == (
            rows,
            math.ceil(columns / group),
            math.ceil(columns * bits / 32),
        )
        if has_shapes and (group == columns or group % 8 == 0) and (zeros is not None or scheme.get("symmetric", True)):
            fitting.add((bits, group))
    if len(fitting) != 1:
        return None
    ((bits, group),) = fitting
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack_from_int32(zeros, bits, scales.shape, packed_dim=0)
    if zeros is not None and (zeros.dtype, zeros.shape) != (torch.int8, scales.shape):
        return None
    codes, code = (words, INT4) if bits == 4 else (unpack_from_int32(words, bits, torch.Size(shape)), "int8")
    return PackedWeight(codes, code, columns, scales, (1, group), zeros, is_read_by_transformers=False)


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
    return PackedWeight(blocks.flatten(2), FP4, 32 * scales.shape[-1], scales, _MX_BLOCK, is_transposed=True)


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
    code = FP4 if codes.dtype == torch.int8 else str(codes.dtype).removeprefix("torch.")
    return PackedWeight(codes, code, columns, scales.expand(*stack, -1, -1), block, is_read_by_transformers=is_usual)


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


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
