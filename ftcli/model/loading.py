"""Loads a model's weights in the checkpoint's architecture, or builds the model without them."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    modeling_utils,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ftcli.errors import InputError, RunError, listing
from ftcli.model.base import ModelInfo, explained, hub_options
from ftcli.model.checkpoint import accounted_for, unreported_missing
from ftcli.model.heads import Classifier, config_settings
from ftcli.model.packed.tensor import PackedTensor
from ftcli.model.packed.weights import pack_token_tables, packed_weights, packing_experts, token_tables, unpack
from ftcli.model.quantised import (
    correct_cpu_dequantising,
    dequantise,
    finish_dequantising,
    forget_quantisation,
    loading_options,
    make_trainable_through,
    stored_as,
)
from ftcli.model.structure import (
    body_of,
    expert_count,
    head_modules,
    head_of,
    idle_modules,
    image_modules,
    is_bidirectional,
    is_within,
    quantised_layers,
    text_modules,
)
from ftcli.model.unpacking import PACKED_KINDS

# Without this environment variable, transformers reads the whole checkpoint ahead.
ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
_ENCODER_HEAD_SIZE = 0.02  # the standard deviation that transformers starts it with


def auto_class(base: ModelInfo) -> Any:
    """Returns the transformers Auto class that loads the checkpoint in its saved architecture."""
    if base.head:
        return AutoModelForSequenceClassification if isinstance(base.head, Classifier) else AutoModel
    # For some multimodal checkpoints, AutoModelForCausalLM would load the text part alone, as another architecture.
    multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(base.config.model_type)
    if multimodal in (base.config.architectures or ()):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def has_text_only_class(base: ModelInfo) -> bool:
    """Returns whether AutoModelForCausalLM would load only the text part of this multimodal checkpoint."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(base.config.model_type)
    return auto_class(base) is AutoModelForImageTextToText and causal not in base.config.architectures


def needs_eager_attention(base: ModelInfo) -> bool:
    """Returns whether the model soft-caps its attention logits, which SDPA cannot do."""
    return bool(getattr(base.text_config, "attn_logit_softcapping", None))


def _options(base: ModelInfo, dtype: torch.dtype) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": base.spec.trust_remote_code}
    if needs_eager_attention(base):
        options["attn_implementation"] = "eager"
    return options


def _keep_weights_still(model: Any) -> None:
    """Stops RWKV from dividing its weights in place in evaluation mode, for fp16's sake. They would be saved so."""
    if getattr(model.config, "rescale_every", 0):
        model.config.rescale_every = 0


def load_model(
    base: ModelInfo, dtype: torch.dtype, device: torch.device | None = None, keeps_packed: bool = False
) -> Any:
    """Returns the model with its weights on `device`, by default the CPU.

    Each weight goes straight to the device, and is quantised there if the recipe asks for that.
    With `keeps_packed`, a checkpoint's FP8, MXFP4 or int4 weights stay so, and cannot train.
    """
    model, new_weights = load_weights(base, dtype, device, keeps_packed)
    return finish_loading(model, base, new_weights)


def load_weights(
    base: ModelInfo, dtype: torch.dtype, device: torch.device | None = None, keeps_packed: bool = False
) -> tuple[Any, list[str]]:
    """Loads a checkpoint, without `finish_loading`. Returns the model, and the names of a new head's weights.

    It raises an InputError if any other weight is missing from the checkpoint.
    """
    options = _options(base, dtype) | _checkpoint_options(base, device or torch.device("cpu"))
    with (
        explained(base.spec, base.key),
        accounted_for(base, partial(_with_usual_head, base, dtype), keeps_packed),
        _quantising(base, dtype),
    ):
        model, report = auto_class(base).from_pretrained(
            base.spec.name, revision=base.spec.revision, output_loading_info=True, **options
        )
    if quantised_layers(model):
        correct_cpu_dequantising()
    if base.dequantised_from not in (None, *PACKED_KINDS):
        finish_dequantising(model, dtype)
    make_trainable_through(model, dtype)
    _keep_weights_still(model)

    missing = set(report["missing_keys"]) | unreported_missing(model)
    may_be_new = idle_modules(model) | (head_modules(model) if base.lacks_head else {})
    new_weights = sorted(name for name in missing if is_within(name, may_be_new))
    missing -= set(new_weights)
    if missing:
        names = listing(sorted(missing), 3)
        cause = f"{base.key}: {base.spec.name} has no weights for {names}, which would be randomly initialised."
        raise InputError(f"{cause}\n  Give a whole {'model' if base.head else 'causal language model'}.")
    return model, new_weights


@contextmanager
def _quantising(base: ModelInfo, dtype: torch.dtype) -> Iterator[None]:
    """Has loading quantise any stacked experts, and read a weight at a time if the model is to be small."""
    spec = base.spec
    with ExitStack() as stack:
        if spec.quantization or base.dequantised_from:
            stack.enter_context(patch.dict(os.environ, {ONE_AT_A_TIME: "1"}))
            # transformers would reserve the unpacked model's size on the GPU, or else nearly all of its memory.
            stack.enter_context(patch.object(modeling_utils, "caching_allocator_warmup", lambda *_: None))
        if spec.quantization and spec.quantize_experts and expert_count(base.config):
            stack.enter_context(packing_experts(skeleton(base, dtype), spec.quantization))
        yield


def _with_usual_head(base: ModelInfo, dtype: torch.dtype) -> Any:
    """Builds the decoder as a language model without weights, whatever head it is to get."""
    return skeleton(replace(base, head=None), dtype)


def _checkpoint_options(base: ModelInfo, device: torch.device) -> dict[str, Any]:
    """Returns the arguments that `from_pretrained` needs beyond those of `from_config`."""
    # With kernels on, transformers would fetch some, and swap them in in training mode, after the self-check.
    options: dict[str, Any] = {"use_kernels": False}
    if base.dequantised_from in PACKED_KINDS:
        options["config"] = _unquantised_config(base)
    else:
        options |= config_settings(base.head)
    if base.spec.quantization:
        skipped = unquantised_modules(base) if base.sees_images or base.head else None
        options |= loading_options(base.spec.quantization, base.config, skipped)
    if base.spec.quantization or base.dequantised_from or device.type != "cpu":
        options["device_map"] = {"": device}
    return options


def _unquantised_config(base: ModelInfo) -> Any:
    """Returns the checkpoint's config, with which transformers takes the unpacked weights for ordinary ones."""
    with explained(base.spec, base.key):
        config = AutoConfig.from_pretrained(base.spec.name, **hub_options(base.spec))  # base.config may have grown
    forget_quantisation(config)
    config.update(config_settings(base.head))
    return config


def unquantised_modules(base: ModelInfo) -> list[str]:
    """Returns the names of the modules that quantising must skip: the head, and the modules for images.

    The modules for images are small, may train, and are exported as they are.
    """
    model = skeleton(base, torch.float32)
    head_names = [name for name, module in model.named_modules() if module is head_of(model)]
    return list(dict.fromkeys([*image_modules(model), *head_names, *head_modules(model), *idle_modules(model)]))


def finish_loading(model: Any, base: ModelInfo, new_weights: Sequence[str]) -> Any:
    """Adds rows for any new tokens, packs the embeddings if asked, and starts any new head. Returns the model."""
    if base.grown:
        unpack(model, [table for table in token_tables(model) if isinstance(table, PackedTensor)])
        torch.manual_seed(0)  # new rows are the mean of the old, plus a trace of noise
        model.resize_token_embeddings(base.text_config.vocab_size)
    if base.spec.quantize_embeddings:
        pack_token_tables(model)
    _start_head(model, new_weights)
    if isinstance(base.head, Classifier) and not is_bidirectional(base.config):
        _require_last_token_head(model, base)
    return model


def load_dequantised(base: ModelInfo, trained_in: torch.dtype, dtype: torch.dtype) -> Any:
    """Returns a model that was trained quantised as an ordinary one on the CPU, with the rounding that it saw."""
    model = load_model(base, trained_in)
    if not stored_as(base.config):
        _undo_other_rounding(model, base)
    unpack(model, packed_weights(model).values())
    if quantised_layers(model):
        dequantise(model, dtype)
    elif dtype == torch.float32:
        model.float()
    return model


def _undo_other_rounding(model: Any, base: ModelInfo) -> None:
    """Restores the checkpoint's exact values in all but the language model's quantised layers."""
    unrounded = base.spec.model_copy(update={"quantization": None, "quantize_embeddings": False})
    exact = load_model(replace(base, spec=unrounded), base.config.dtype)
    in_text = text_modules(model)
    for name in quantised_layers(model).keys() - in_text.keys():
        model.set_submodule(name, exact.get_submodule(name))
    for name, parameter in model.named_parameters():
        if type(parameter) is nn.Parameter:  # a quantised weight is of a subclass
            parameter.data = exact.get_parameter(name).data


@torch.no_grad()
def _start_head(model: Any, new_weights: Sequence[str]) -> None:
    """Gives a new head's matrices the same values on every rank and in every run.

    A decoder's head starts small, so that the first outputs are near zero and not noise to be unlearnt.
    """
    rng = torch.Generator().manual_seed(0)
    for name in new_weights:
        weight = model.get_parameter(name)
        if weight.ndim == 2:
            size = 0.05 / weight.shape[1] ** 0.5 if name == "score.weight" else _ENCODER_HEAD_SIZE
            weight.copy_(torch.randn(weight.shape, generator=rng) * size)


@torch.no_grad()
def _require_last_token_head(model: Any, base: ModelInfo) -> None:
    """Raises unless a decoder scores its last token with one linear layer, which is how ftcli computes its head."""
    head = getattr(model, "score", None)
    ids = torch.tensor([base.tokenizer.encode("a b", add_special_tokens=False)], device=model.device)
    if type(head) is nn.Linear and head.bias is None:
        stock_logits = model(input_ids=ids).logits
        hidden = body_of(model)(input_ids=ids)[0]
        if torch.allclose(stock_logits, head(hidden)[:, -1], rtol=1e-2, atol=1e-4):
            return
    cause = f"base_model: {type(model).__name__} does not score the last token with one linear layer."
    raise InputError(f"{cause}\n  Choose a model of another family.")


def parameter_shapes(model: nn.Module) -> list[tuple[str, torch.Size]]:
    """Returns each parameter's name and shape, from which another rank can build the same model."""
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


def skeleton(base: ModelInfo, dtype: torch.dtype) -> Any:
    """Builds the model from its config on the meta device. Neither its weights nor its buffers have values."""
    with torch.device("meta"):
        return _from_config(base, dtype)


def without_weights(base: ModelInfo, dtype: torch.dtype) -> Any:
    """Builds the model from its config with real buffers, and with its weights on the meta device."""
    with init_empty_weights(include_buffers=False):
        return _from_config(base, dtype)


def _from_config(base: ModelInfo, dtype: torch.dtype) -> Any:
    with explained(base.spec, base.key):
        return auto_class(base).from_config(copy.deepcopy(base.config), **_options(base, dtype))


def meta_model_like(base: ModelInfo, dtype: torch.dtype, shapes: list[tuple[str, torch.Size]]) -> Any:
    """Builds a model with its weights on the meta device, whose `parameter_shapes` are `shapes`.

    A sharded engine then fills it from the rank that loaded the checkpoint.
    """
    model = without_weights(base, dtype)
    model.tie_weights()
    _keep_weights_still(model)
    # Whatever the config says, transformers does not tie weights that the checkpoint stores with different values.
    for name in dict(shapes).keys() - dict(model.named_parameters()).keys():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(torch.empty_like(model.get_parameter(name))))
    if parameter_shapes(model) != shapes:
        raise RunError("The ranks built different models.\n  Give every node the same model and libraries.")
    return model


def train_text_weights(model: Any, others: Sequence[str]) -> None:
    """Freezes every weight but the language model's and those of the modules named in `others`."""
    trained = {weight for module in text_modules(model).values() for weight in module.parameters(recurse=False)}
    for name in others:
        trained.update(model.get_submodule(name).parameters())
    if others:
        trained.update(body_of(model).parameters(recurse=False))  # such as LLaVA-NeXT's image_newline
    for parameter in model.parameters():
        if parameter not in trained:
            parameter.requires_grad_(False)
    for module in idle_modules(model).values():
        module.requires_grad_(False)
