"""Keeps frozen linear layers in 4 or 8 bits, through bitsandbytes, and recognises quantised checkpoints."""

import math
import warnings
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.quantization_config import BitsAndBytesConfig

from ftcli.errors import InputError
from ftcli.model.packed.weights import expose_bytes, packed_weights
from ftcli.model.patching import replace_forward
from ftcli.model.structure import quantised_layers
from ftcli.model.unpacking import PACKED_KINDS, integer_kind, is_fp8
from ftcli.recipe.models import Quantization

SETTINGS: dict[Quantization, dict[str, Any]] = {
    Quantization.NF4: {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    Quantization.INT8: {"load_in_8bit": True},
}
CAN_DEQUANTISE = ("nf4", "fp4", "int8", *PACKED_KINDS)


def stored_settings(config: Any) -> dict[str, Any]:
    """Returns a checkpoint's quantization_config, which a multimodal model may keep in its text config."""
    text = getattr(config, "text_config", None)
    in_text = text.get("quantization_config") if isinstance(text, dict) else getattr(text, "quantization_config", None)
    return getattr(config, "quantization_config", None) or in_text or {}


def forget_quantisation(config: Any) -> None:
    """Removes `quantization_config` from a config, in place, so that it describes the dequantised model."""
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)


def stored_as(config: Any) -> str | None:
    """Returns the name of the checkpoint's quantisation, such as nf4 or fp8, or None if it is not quantised."""
    stored = stored_settings(config)
    if not stored:
        return None
    if stored.get("load_in_4bit"):
        return str(stored.get("bnb_4bit_quant_type", "fp4"))
    if stored.get("load_in_8bit"):
        return str(Quantization.INT8)
    if is_fp8(stored):
        return "fp8"
    integers = integer_kind(stored)
    if integers:
        return integers
    method = str(stored.get("quant_method", "an unknown kind"))
    family = getattr(config, "model_type", "")
    if method == "mxfp4" and "gpt_oss" not in family:
        return f"mxfp4 for {family}"  # only gpt-oss's layout is known
    if method in ("compressed-tensors", "modelopt"):  # of which only some kinds can be loaded
        variant = "with transforms" if stored.get("transform_config") else stored.get("format")
        if variant == "pack-quantized":
            variant = "not int4 or int8 in groups of adjacent columns"
        return f"{method} ({stored.get('quant_algo') or variant or 'not FP8'})"
    return method


def loading_options(kind: Quantization, config: Any, skipped: list[str] | None) -> dict[str, Any]:
    """Returns the arguments of `from_pretrained` that quantise all but the `skipped` modules.

    A checkpoint that is stored quantised needs none.
    """
    if stored_as(config):
        return {}
    return {"quantization_config": BitsAndBytesConfig(**SETTINGS[kind], llm_int8_skip_modules=skipped)}


def finish_dequantising(model: Any, dtype: torch.dtype) -> None:
    """Turns a model from a bitsandbytes checkpoint into an ordinary one in `dtype` that can train, in place."""
    if quantised_layers(model):
        dequantise(model, dtype)
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.to(dtype)
        parameter.requires_grad_(parameter.is_floating_point())


@cache
def correct_cpu_dequantising() -> Any:
    """Wraps bitsandbytes' CPU kernel for 4-bit weights, and returns the registration, which must stay alive.

    With AVX-512, that kernel takes each row to begin a new block of weights. If a row is not a whole number of blocks,
    most weights then get another block's scale. Such a matrix is dequantised as a single row instead.
    """
    operator = torch.ops.bitsandbytes.dequantize_4bit.default
    kernel = torch.library.get_kernel(operator, "CPU")

    def dequantise(keys: Any, codes: Tensor, scales: Tensor, block: int, kind: str, shape: Any, dtype: Any) -> Any:
        rows = [1, math.prod(shape)] if shape[-1] % block else shape
        return kernel.call_boxed(keys, codes, scales, block, kind, rows, dtype).view(shape)

    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl(operator, dequantise, "CPU", with_keyset=True, allow_override=True)
    return library


def make_trainable_through(model: nn.Module, dtype: torch.dtype) -> None:
    """Makes each quantised layer compute in `dtype` with its dequantised weight, so that gradients pass through.

    Its result then does not depend on what else is in the batch.
    """
    for layer in quantised_layers(model).values():
        if type(layer).__name__ == "Linear4bit":
            layer.compute_dtype = dtype
            layer.compute_type_is_set = True
            layer.support_avx512bf16_for_cpu = False  # or a pass without gradients repacks it for inference only
        else:  # LLM.int8 would round the activations too, by outliers that it finds across the micro-batch
            replace_forward(layer, partial(_int8_forward, layer, dtype))


def make_shardable(model: nn.Module, device: torch.device) -> None:
    """Turns each quantised weight into an ordinary parameter that holds its codes, so that FSDP can shard it.

    The scales of an nf4 linear layer stay whole, with the layer.
    """
    # peft's wrappers have the same class names, and no weight.
    layers = [layer for layer in quantised_layers(model).values() if "weight" in layer._parameters]
    if (layers or packed_weights(model)) and torch.__version__ < "2.13":  # whose FSDP takes only floating-point ones
        fix = "Upgrade torch, or use ddp. For an FP8, MXFP4 or int4 checkpoint, base_model.unpack will do."
        raise InputError(f"engine.type: fsdp needs torch 2.13 to shard quantised weights.\n  {fix}")
    expose_bytes(model, device)
    for layer in layers:
        replace_forward(layer, partial(_nf4_forward, layer, layer.weight.quant_state))
        layer.weight = nn.Parameter(layer.weight.data, requires_grad=False)


def _nf4_forward(layer: Any, scales: Any, inputs: Tensor) -> Tensor:
    from bitsandbytes import matmul_4bit

    bias = None if layer.bias is None else layer.bias.to(layer.compute_dtype)
    product: Tensor = matmul_4bit(inputs.to(layer.compute_dtype), layer.weight, scales, bias=bias)
    return product.to(inputs.dtype)


def _int8_forward(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    scales = layer.weight.SCB[:, None] / 127
    product: Tensor = _Int8Product.apply(inputs.to(dtype), layer.weight.data, scales)  # type: ignore[no-untyped-call]
    if layer.bias is not None:
        product = product + layer.bias.to(dtype)
    return product


class _Int8Product(torch.autograd.Function):
    """Multiplies by an int8 weight. It dequantises again in the backward pass, so that no full weight is kept."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        context.save_for_backward(codes, scales)
        return F.linear(inputs, (codes * scales).to(inputs.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = context.saved_tensors
        return gradient @ (codes * scales).to(gradient.dtype), None, None


def dequantise(model: Any, dtype: torch.dtype) -> None:
    """Replaces the quantised layers with ordinary ones that hold the rounded weights in `dtype`, in place."""
    transposed = [name for name, layer in quantised_layers(model).items() if layer.source_cls is Conv1D]
    model.dequantize(dtype)
    if dtype == torch.float32:
        model.float()
    for name in transposed:  # transformers makes these Linear, which GPT-2's checkpoints would read the wrong way round
        linear = model.get_submodule(name)
        layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight = nn.Parameter(linear.weight.detach().T.contiguous())
        layer.bias = linear.bias
        model.set_submodule(name, layer)
