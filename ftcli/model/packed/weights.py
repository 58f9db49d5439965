"""Packs and unpacks a model's weights: its stacked experts, its embedding and its head."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ftcli.model.packed.packing import NF4, Packing
from ftcli.model.packed.products import pieces
from ftcli.model.packed.tensor import PackedTensor
from ftcli.model.structure import expert_weights, has_outputs_in_columns
from ftcli.recipe.models import Quantization

GROUP = 64  # the weights that share a scale, as in bitsandbytes' nf4 layers


@torch.no_grad()
def pack(weight: Tensor, kind: Quantization, is_transposed: bool = False) -> PackedTensor:
    """Rounds a matrix, or a stack of them, to nf4 or int8. Groups run along the columns, or the rows if transposed."""
    matrices = weight.mT if is_transposed else weight
    columns = matrices.shape[-1]
    # An nf4 scale is its group's largest weight, which the weight's type holds exactly.
    packing = Packing(kind.value, columns, GROUP, weight.dtype if kind == NF4 else torch.float32)
    rounded = _in_nf4 if kind == NF4 else _in_int8
    shape = (*matrices.shape[:-1], packing.row_bytes)
    packed = torch.empty(shape, dtype=torch.uint8, device=weight.device)
    for piece in pieces(len(matrices), matrices[0].numel(), weight.device):
        padded = F.pad(matrices[piece], (0, packing.groups * GROUP - columns)).contiguous()
        codes, scales = rounded(padded)
        leading = padded.shape[:-1]
        packed[piece] = packing.join(codes.view(*leading, -1), scales.view(*leading, -1).to(packing.scale_type))
    return PackedTensor(packed, packing, weight.dtype, is_transposed)


def packed_bytes(kind: Quantization, size: int) -> float:
    """Returns the bytes that `pack` makes of a weight of `size` bytes, with its share of the scales."""
    return 0.5 + size / GROUP if kind == NF4 else 1 + 4 / GROUP


def _in_nf4(values: Tensor) -> tuple[Tensor, Tensor]:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(values, blocksize=GROUP, quant_type=NF4)
    return codes, state.absmax


def _in_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    groups = values.float().view(-1, GROUP)
    scales = groups.abs().amax(1, keepdim=True) * (1 / 127)
    return (groups / scales).nan_to_num_(0).round_().to(torch.int8), scales


@contextmanager
def packing_experts(skeleton: Any, kind: Quantization) -> Iterator[None]:
    """Packs each stack of experts as transformers loads it, so that no two are ever whole in memory.

    `skeleton` is the same model without weights.
    """
    is_transposed = {}
    for name in expert_weights(skeleton):
        owner, _, leaf = name.rpartition(".")
        experts = skeleton.get_submodule(owner)
        is_transposed[type(experts), leaf] = has_outputs_in_columns(experts, skeleton.config)

    def replaced(module: nn.Module, leaf: str, weight: nn.Parameter) -> nn.Parameter | None:
        is_loaded = getattr(weight, "_is_hf_initialized", False) and not isinstance(weight, PackedTensor)
        if not is_loaded or (type(module), leaf) not in is_transposed:
            return None
        packed = nn.Parameter(pack(weight, kind, is_transposed[type(module), leaf]))
        vars(packed)["_is_hf_initialized"] = True  # or transformers would give it random values
        return packed

    with register_module_parameter_registration_hook(replaced):  # type: ignore[arg-type]
        yield


def token_tables(model: Any) -> list[Tensor]:
    """Returns the weights of the embedding and of the head. If they are tied, that is one weight."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return list(dict.fromkeys(end.weight for end in ends if hasattr(end, "weight")))


def pack_token_tables(model: Any) -> None:
    """Rounds the embedding and the head to int8, in place, unless the checkpoint has packed them."""
    for index in range(len(token_tables(model))):  # no list holds the first while the second is packed
        table = token_tables(model)[index]
        if not isinstance(table, PackedTensor):
            _replace(model, [table], lambda weight: pack(weight, Quantization.INT8))


def packed_weights(model: nn.Module) -> dict[str, PackedTensor]:
    """Returns the model's packed weights by name."""
    return {name: weight for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)}


def unpack(model: nn.Module, weights: Collection[PackedTensor]) -> None:
    """Replaces some of the model's packed weights with ordinary ones, in place."""
    _replace(model, weights, PackedTensor.unpacked)


def _replace(model: nn.Module, weights: Collection[Tensor], change: Callable[[Any], Tensor]) -> None:
    """Replaces each of the weights in every module that has it, so that tied weights stay tied."""
    for weight, places in _places(model, weights).items():
        changed = nn.Parameter(change(weight), weight.requires_grad)
        for module, leaf in places:
            setattr(module, leaf, changed)


def _places(model: nn.Module, weights: Collection[Tensor]) -> dict[Any, list[tuple[nn.Module, str]]]:
    """Returns the modules that have each weight, with its name in each."""
    places: dict[Any, list[tuple[nn.Module, str]]] = {weight: [] for weight in weights}
    for module in model.modules():
        for leaf, weight in module.named_parameters(recurse=False):
            if weight in places:
                places[weight].append((module, leaf))
    return places


class PackedShape(NamedTuple):
    """Describes a packed weight to another rank."""

    shape: torch.Size  # of its bytes
    packing: Packing
    dtype: torch.dtype
    is_transposed: bool


def packed_shapes(model: nn.Module) -> dict[str, PackedShape]:
    """Returns how each of the model's packed weights is held, by name."""
    return {
        name: PackedShape(weight.packed.shape, weight.packing, weight.dtype, weight.is_transposed)
        for name, weight in packed_weights(model).items()
    }


def pack_like(model: nn.Module, shapes: dict[str, PackedShape]) -> None:
    """Gives a model on the meta device the packed weights that `packed_shapes` describes, without their values."""
    by_weight = {model.get_parameter(name): shape for name, shape in shapes.items()}

    def empty(weight: nn.Parameter) -> Tensor:
        shape, packing, dtype, is_transposed = by_weight[weight]
        return PackedTensor(torch.empty(shape, dtype=torch.uint8, device="meta"), packing, dtype, is_transposed)

    _replace(model, by_weight, empty)


class _Gathered(PackedTensor):
    """A packed weight whose bytes are a parameter of a module, which FSDP exchanges as it gathers and shards."""

    place: tuple[nn.Module, str]

    @property
    def packed(self) -> Tensor:  # type: ignore[override]
        return getattr(*self.place)  # type: ignore[no-any-return]


def expose_bytes(model: nn.Module, device: torch.device) -> None:
    """Makes each packed weight's bytes an ordinary parameter, which FSDP can shard by rows or by experts."""
    for weight, places in _places(model, packed_weights(model).values()).items():
        parameter = nn.Parameter(weight.packed, requires_grad=False)
        stand_in = torch.empty((), dtype=torch.uint8, device=device).expand(parameter.shape)
        for module, leaf in places:
            delattr(module, leaf)
            module.register_parameter(f"{leaf}_bytes", parameter)
            gathered = _Gathered(stand_in, weight.packing, weight.dtype, weight.is_transposed)
            gathered.place = module, f"{leaf}_bytes"
            setattr(module, leaf, gathered)
