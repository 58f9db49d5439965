"""Loading weights in the checkpoint's own architecture, and telling its language model from the rest."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from ftcli.errors import InputError, RunError, listing
from ftcli.model.base import ModelInfo, explained, hub_options, is_classifier
from ftcli.model.checkpoint import accounted_for, unreported_missing
from ftcli.model.quantised import (
    correct_cpu_dequantising,
    dequantise,
    finish_dequantising,
    forget_quantisation,
    loading_options,
    make_trainable_through,
    stored_as,
)
from ftcli.model.structure import body_of, head_of, image_modules, quantised_layers, text_modules
from ftcli.model.unpacking import PACKED_KINDS

ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # a variable; without it transformers reads the whole checkpoint ahead


def auto_class(base: ModelInfo) -> Any:
    """For some multimodal checkpoints AutoModelForCausalLM loads the text part alone, as another architecture."""
    config = base.config
    if base.scalar:
        return AutoModelForSequenceClassification
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    return AutoModelForImageTextToText if whole in (config.architectures or ()) else AutoModelForCausalLM


def has_text_only_class(base: ModelInfo) -> bool:
    """Whether AutoModelForCausalLM would load another architecture than the one that ftcli trains."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(base.config.model_type)
    return auto_class(base) is AutoModelForImageTextToText and causal not in base.config.architectures


def needs_eager_attention(base: ModelInfo) -> bool:
    """SDPA has no soft-cap."""
    return bool(getattr(base.text_config, "attn_logit_softcapping", None))


def _options(base: ModelInfo, dtype: torch.dtype) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": base.spec.trust_remote_code}
    if needs_eager_attention(base):
        options["attn_implementation"] = "eager"
    return options


def _keep_weights_still(model: Any) -> None:
    """In evaluation mode RWKV divides its own weights in place, for fp16's sake. They would be saved so."""
    if getattr(model.config, "rescale_every", 0):
        model.config.rescale_every = 0


def load_model(base: ModelInfo, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Each weight goes straight to `device`, and is quantised there if it is to be. The default is the CPU."""
    model, has_new_head = load_weights(base, dtype, device)
    return finish_loading(model, base, has_new_head)


def load_weights(base: ModelInfo, dtype: torch.dtype, device: torch.device | None = None) -> tuple[Any, bool]:
    """The checkpoint as it is, and whether it lacked the reward head that it now has."""
    device = device or torch.device("cpu")
    # Or it would fetch kernels, and swap them in training mode, after the self-check.
    more: dict[str, Any] = {"use_kernels": False}
    if base.dequantised_from in PACKED_KINDS:
        more["config"] = _unquantised_config(base)
    elif base.scalar:
        more["num_labels"] = 1
    if base.spec.quantization:
        more |= loading_options(
            base.spec.quantization, base.config, unquantised_modules(base) if base.sees_images else None
        )
    if base.spec.quantization or base.dequantised_from or device.type != "cpu":
        more["device_map"] = {"": device}
    language_model = partial(skeleton, replace(base, scalar=False), dtype)
    with explained(base.spec, base.key), accounted_for(base, language_model):
        model, report = auto_class(base).from_pretrained(
            base.spec.name, revision=base.spec.revision, output_loading_info=True, **_options(base, dtype), **more
        )
    if quantised_layers(model):
        correct_cpu_dequantising()
    if base.dequantised_from not in (None, *PACKED_KINDS):
        finish_dequantising(model, dtype)
    make_trainable_through(model, dtype)
    _keep_weights_still(model)
    missing = set(report["missing_keys"]) | unreported_missing(model)
    new_head = base.scalar and not is_classifier(base.config) and "score.weight" in missing
    if names := sorted(missing - ({"score.weight"} if new_head else set())):
        cause = f"{base.key}: {base.spec.name} has no weights for {listing(names, 3)}, which would start random."
        raise InputError(f"{cause}\n  Give a whole causal language model.")
    return model, new_head


def _unquantised_config(base: ModelInfo) -> Any:
    """Returns the checkpoint's config, with which transformers takes the unpacked weights for ordinary ones."""
    with explained(base.spec, base.key):
        config = AutoConfig.from_pretrained(base.spec.name, **hub_options(base.spec))  # base.config may have grown
    forget_quantisation(config)
    if base.scalar:
        config.num_labels = 1
    return config


def unquantised_modules(base: ModelInfo) -> list[str]:
    """The head, as always; and the modules for images, which are small, may train, and are exported as they are."""
    model = skeleton(base, torch.float32)
    return [*image_modules(model), *(name for name, module in model.named_modules() if module is head_of(model))]


def finish_loading(model: Any, base: ModelInfo, has_new_head: bool) -> Any:
    """Gives the model rows for any new tokens, and readies its reward head."""
    if base.grown:
        torch.manual_seed(0)  # new rows are the mean of the old, plus a trace of noise
        model.resize_token_embeddings(base.text_config.vocab_size)
    if base.scalar:
        _prepare_reward_head(model, base, has_new_head)
    return model


def load_dequantised(base: ModelInfo, trained_in: torch.dtype, dtype: torch.dtype) -> Any:
    """A model that was trained quantised, as an ordinary one on the CPU with the rounded weights that training saw."""
    model = load_model(base, trained_in)
    if not stored_as(base.config):
        _undo_other_rounding(model, base)
    dequantise(model, dtype)
    return model


def _undo_other_rounding(model: Any, base: ModelInfo) -> None:
    """Only the quantised layers that text passes through stay as training saw them. A vision tower is the base's."""
    exact = load_model(replace(base, spec=base.spec.model_copy(update={"quantization": None})), base.config.dtype)
    in_text = text_modules(model)
    for name in quantised_layers(model).keys() - in_text.keys():
        model.set_submodule(name, exact.get_submodule(name))
    for name, parameter in model.named_parameters():
        if type(parameter) is nn.Parameter:
            parameter.data = exact.get_parameter(name).data


@torch.no_grad()
def _prepare_reward_head(model: Any, base: ModelInfo, is_new: bool) -> None:
    """A new head starts small, so that the first rewards are near zero and not noise to be unlearnt."""
    head = getattr(model, "score", None)
    ids = torch.tensor([base.tokenizer.encode("a b", add_special_tokens=False)], device=model.device)
    if type(head) is nn.Linear and head.bias is None:
        if is_new:
            noise = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(0))
            head.weight.copy_(noise * 0.05 / head.in_features**0.5)
        if torch.allclose(model(input_ids=ids).logits, head(body_of(model)(input_ids=ids)[0])[:, -1], 1e-2, 1e-4):
            return
    cause = f"base_model: {type(model).__name__} does not score the last token with one linear layer."
    raise InputError(f"{cause}\n  Choose another model for a reward model.")


def parameter_shapes(model: nn.Module) -> list[tuple[str, torch.Size]]:
    """Each parameter's name and shape, from which another rank can build the same model."""
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


def skeleton(base: ModelInfo, dtype: torch.dtype) -> Any:
    """The model's modules and shapes, from its config alone."""
    with torch.device("meta"):
        return _from_config(base, dtype)


def without_weights(base: ModelInfo, dtype: torch.dtype) -> Any:
    """The model's modules and buffers, with no memory behind its weights."""
    with init_empty_weights(include_buffers=False):
        return _from_config(base, dtype)


def _from_config(base: ModelInfo, dtype: torch.dtype) -> Any:
    with explained(base.spec, base.key):
        return auto_class(base).from_config(copy.deepcopy(base.config), **_options(base, dtype))


def meta_model_like(base: ModelInfo, dtype: torch.dtype, shapes: list[tuple[str, torch.Size]]) -> Any:
    """The modules of the loaded model that `shapes` describes, with no memory behind their weights."""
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


def train_text_weights(model: Any, others: Sequence[str] = ()) -> None:
    """Full fine-tuning, of the language model and the modules that are named. The rest is frozen and said to be."""
    used = {parameter for module in text_modules(model).values() for parameter in module.parameters(recurse=False)}
    used |= {parameter for name in others for parameter in model.get_submodule(name).parameters()}
    used |= set(body_of(model).parameters(recurse=False) if others else ())  # such as LLaVA-NeXT's image_newline
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.requires_grad and parameter in used)
