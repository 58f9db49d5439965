"""Writes rounded weights in the layouts of compressed-tensors, which vLLM and transformers load."""

from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ftcli.errors import InputError
from ftcli.model.carrying import stored_tensors
from ftcli.model.compatibility import edited_json
from ftcli.model.grids import Grid, grids_of
from ftcli.model.packed.weights import token_tables
from ftcli.model.structure import LINEAR, expert_weights, modules_of
from ftcli.recipe.models import BaseModel
from ftcli.recipe.trainers import ServedFormat


def require_library(place: str) -> None:
    """Raises an InputError unless compressed-tensors is installed. `place` names what needs it."""
    if not find_spec("compressed_tensors"):
        fix = "Install ftcli with its compressed-tensors extra, as in pip install '.[compressed-tensors]'."
        raise InputError(f"{place} needs compressed-tensors, which is not installed.\n  {fix}")


def require_storable(model: Any, served: ServedFormat, place: str) -> None:
    """Raises an InputError unless the format has a place for the model's weights.

    The model must have no adapter yet. `place` is the key or the flag that asks for the format.
    """
    grids = grids_of(model, served)
    if grids.keys() <= set(token_tables(model)):
        cause = (
            f"{place}: {served} groups a layer's weights by 32 inputs, and no layer of this model has a size that "
            "allows it."
        )
        raise InputError(f"{cause}\n  Leave it out, or write fp8 and serve the model with vLLM.")
    if served.is_gguf:
        return
    if not all(weight in grids for weight in expert_weights(model).values()):
        raise InputError(
            f"{place}: {served} groups a layer's weights by 32 inputs, and the size of these experts does not allow "
            "it.\n  Write fp8."
        )
    weights = {name: weight.to("meta") for name, weight in model.named_parameters() if weight in grids}
    are_matrices = all(weight.ndim == 2 for weight in revert_weight_conversion(model, weights).values())
    if not are_matrices or any(grid.is_transposed for grid in grids.values()):
        cause = f"{place}: {served} is for linear layers, and this family stores its weights in another way."
        raise InputError(f"{cause}\n  Write q4_0 or q8_0, for a GGUF file.")


def compressed(name: str, matrix: Tensor, grid: Grid, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors that stand for a rounded matrix in a checkpoint whose other weights are in `dtype`."""
    from compressed_tensors.compressors import pack_to_int32

    if grid.format == ServedFormat.FP8:
        codes, scales = Grid(grid.format, matrix.shape[1]).codes_and_scales(matrix)
        scale_type = torch.promote_types(dtype, torch.bfloat16)  # in fp16, such small scales would be rounded
        return {name: codes.flatten(1).to(torch.float8_e4m3fn), f"{name}_scale": scales.flatten(1).to(scale_type)}
    codes, scales = grid.codes_and_scales(matrix)
    return {
        f"{name}_packed": pack_to_int32(codes.flatten(1).to(torch.int8), 4),
        f"{name}_scale": scales.flatten(1).to(dtype),
        f"{name}_shape": torch.tensor(matrix.shape),
    }


def write_settings(model: Any, grids: dict[str, Grid], folder: Path) -> None:
    """Adds `quantization_config` to the config in `folder`, which has all of its weights by now."""
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    grid = next(iter(grids.values()))
    if grid.format == ServedFormat.FP8:  # a server rounds each token's activations too, with a scale that it finds
        scheme, layout = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]), "float-quantized"
    else:
        scheme, layout = preset_name_to_scheme("W4A16", ["Linear"]), "pack-quantized"
        scheme.weights.group_size = grid.group
    scheme.format = layout
    settings = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=layout,
        quantization_status="compressed",
        ignore=_whole_layers(model, grids, folder),
    )
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = settings.model_dump(mode="json")


def _whole_layers(model: Any, rounded: Collection[str], folder: Path) -> list[str]:
    """Returns the layers that are not quantised. transformers goes by the model's names, and vLLM by the files'."""
    in_model = {name for name in modules_of(model, LINEAR) if f"{name}.weight" not in rounded}
    # A multimodal model may also be loaded as its text part alone, whose names lack this.
    in_model |= {name.replace("language_model.", "") for name in in_model}
    stored = stored_tensors(BaseModel(name=str(folder.absolute())))
    whole = (name for name in stored if name.endswith(".weight") and f"{name}_scale" not in stored)
    in_files = {name.removesuffix(".weight") for name in whole if "norm" not in name.split(".")[-2]}
    return sorted(in_model | in_files)
