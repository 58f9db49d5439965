"""Multiplies by a packed weight, of which only a piece is unpacked at a time."""

import torch
from torch import Tensor
from transformers.integrations.moe import _grouped_mm

from ftcli.model.packed.packing import Packing

UNPACKED_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 25, "mps": 1 << 24, "meta": 1 << 62}  # values


def pieces(count: int, size: int, device: torch.device) -> list[slice]:
    """Cuts `count` rows or experts, of `size` values each, into the runs that are unpacked together."""
    step = max(1, UNPACKED_AT_ONCE[device.type] // size)
    return [slice(start, start + step) for start in range(0, count, step)]


# To torch.compile it is one operator. Otherwise the compiler could keep the unpacked weight for the backward pass.
@torch.library.custom_op("ftcli::packed_product", mutates_args=())
def product(
    inputs: Tensor,
    packed: Tensor,
    is_transposed: bool,
    code: str,
    columns: int,
    group: int,
    scale_type: torch.dtype,
    has_zeros: bool,
) -> Tensor:
    """Returns inputs @ W, or inputs @ W^T if `is_transposed`. The last five arguments are the Packing of W's rows."""
    packing = Packing(code, columns, group, scale_type, has_zeros)
    runs = pieces(len(packed), columns, packed.device)
    if len(runs) == 1:
        weight = packing.unpack(packed, inputs.dtype)
        return inputs @ (weight.T if is_transposed else weight)
    if is_transposed:
        outputs = inputs.new_empty(len(inputs), len(packed))
        for run in runs:
            outputs[:, run] = inputs @ packing.unpack(packed[run], inputs.dtype).T
        return outputs
    total = inputs.new_zeros(len(inputs), columns, dtype=torch.float32)
    for run in runs:
        total += inputs[:, run] @ packing.unpack(packed[run], inputs.dtype)
    return total.to(inputs.dtype)


@product.register_fake
def _product_shape(inputs: Tensor, packed: Tensor, is_transposed: bool, _: str, columns: int, *__: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], packed.shape[0] if is_transposed else columns)


def grouped_product(rows: Tensor, packed: Tensor, packing: Packing, is_transposed: bool, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix, as `product` does. The rows of expert i end at ends[i].

    Experts without rows are not unpacked, so a step of decoding reads only the few that it uses.
    """
    bounds = [0, *ends.tolist()]
    used = [expert for expert in range(len(packed)) if bounds[expert] < bounds[expert + 1]]
    used_on_device = torch.tensor(used, dtype=torch.int64, device="cpu").to(packed.device, non_blocking=True)
    outputs = rows.new_zeros(len(rows), packed.shape[1] if is_transposed else packing.columns)
    for run in pieces(len(used), packed.shape[1] * packing.columns, packed.device):
        start, end = bounds[used[run][0]], bounds[used[run][-1] + 1]
        experts = used_on_device[run]
        matrices = packing.unpack(packed[experts], rows.dtype)
        matrices = matrices.mT if is_transposed else matrices
        outputs[start:end] = _grouped_mm(rows[start:end].contiguous(), matrices, ends[experts] - start)
    return outputs
