"""LoRA through peft, with the targets resolved here so that each one is known to take effect."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftcli.errors import InputError, closest, first_line, listing
from ftcli.model.base import Base, explained, saves_embeddings, trained_rows
from ftcli.model.loading import expert_count, head_of, load_model, text_modules
from ftcli.recipe.models import BaseModel, ContinuedLora, Lora

_LINEAR = (nn.Linear, Conv1D)


def add_lora(model: Any, base: Base, lora: Lora, token_rows: Sequence[int]) -> Any:
    """Changes `model` in place and returns peft's wrapper, which is needed only to save."""
    modules = {name: module for name, module in text_modules(model).items() if name != "score"}
    targets = (
        _all_linear(model, modules) if lora.target_modules == "all-linear" else _named(lora.target_modules, modules)
    )
    names = _short_names(targets, model)
    config = LoraConfig(
        task_type=None if base.scalar else "CAUSAL_LM",
        r=lora.r,
        lora_alpha=int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=names,
        trainable_token_indices=_row_owners(model, targets, token_rows) or None,
    )
    wrapper = _attach(model, base, config, "adapter.target_modules")
    # peft shortens a long list to endings, which on loading it may take to mean fused experts as well.
    wrapper.peft_config["default"].target_modules = set(names)
    return wrapper


def continue_lora(model: Any, base: Base, lora: ContinuedLora, token_rows: Sequence[int], hollow: bool) -> Any:
    """Like `add_lora`, with a saved adapter's shape and, unless the model is hollow, its weights."""
    with explained(BaseModel(name=str(lora.path)), "adapter.path"):
        config: Any = LoraConfig.from_pretrained(str(lora.path))
        weights = load_peft_weights(str(lora.path), device="cpu")
    config.inference_mode, config.lora_dropout, config.base_model_name_or_path = False, lora.dropout, None
    if set(token_rows) - trained_rows(config.trainable_token_indices) and not saves_embeddings(config.modules_to_save):
        cause = "adapter.path: the template or the new tokens need embedding rows that this adapter does not train."
        raise InputError(f"{cause}\n  Use the template that it was trained with, or start a new adapter.")
    if base.scalar:  # what it did to the old head has no place under the new one
        config.task_type, inside = None, f"{model.base_model_prefix}."
        weights = {name: value for name, value in weights.items() if name.startswith(f"base_model.model.{inside}")}
        if isinstance(rows := config.trainable_token_indices, dict):
            config.trainable_token_indices = {
                name: rows[name] for name in rows if any(_ends_with(m, name) for m, _ in model.named_modules())
            } or None
    wrapper = _attach(model, base, config, "adapter.path")
    wanted = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    frozen = wrapper.state_dict()  # peft saves the base's embeddings beside an adapter on them, and spare copies
    for name in weights.keys() - wanted.keys():
        is_spare = ".original_module." in name or ".modules_to_save." in name
        if is_spare or (name in frozen and (hollow or torch.equal(frozen[name], weights[name].to(frozen[name].dtype)))):
            del weights[name]
    if odd := sorted(
        k for k in wanted | weights if k not in wanted or k not in weights or wanted[k].shape != weights[k].shape
    ):
        cause = f"adapter.path: {lora.path} does not fit {base.spec.name}, at {listing(odd, 2)}."
        raise InputError(f"{cause}\n  Give the model that it was trained on in base_model.")
    if not hollow:
        set_peft_model_state_dict(wrapper, weights)
    return wrapper


def _attach(model: Any, base: Base, config: Any, key: str) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            wrapper: Any = get_peft_model(model, config, revision=base.spec.revision)
    except ValueError as error:
        raise InputError(f"{key}: {first_line(error)}\n  Choose layers that the model has.") from error
    if base.scalar:
        model.score.requires_grad_()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return wrapper


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """The adapter adds nothing. peft's own switch also freezes weights, which sharded engines do not expect."""
    scalings = [module.scaling for module in model.modules() if isinstance(module, LoraLayer)]
    kept = [dict(scaling) for scaling in scalings]
    for scaling in scalings:
        scaling.update(dict.fromkeys(scaling, 0.0))
    try:
        yield
    finally:
        for scaling, values in zip(scalings, kept, strict=True):
            scaling.update(values)


def merged(base: Base, adapter: Any, weights: dict[str, Tensor]) -> Any:
    """A new fp32 model on the CPU, with the adapter's trained `weights` folded in."""
    model = load_model(base, torch.float32)
    wrapper = _attach(model, base, copy.deepcopy(adapter.peft_config["default"]), "adapter")
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    return wrapper.merge_and_unload()


def _all_linear(model: Any, modules: dict[str, nn.Module]) -> list[str]:
    experts, head = expert_count(model.config), head_of(model)

    def wanted(name: str, module: nn.Module) -> bool:
        parent, _, leaf = name.rpartition(".")
        owner = model.get_submodule(parent)
        routes = "router" in f"{name} {type(owner).__name__}".lower() or leaf.endswith("expert_gate")
        routes = routes or ("gate" in name.split(".") and getattr(module, "out_features", 0) == experts)
        # Mamba's kernels read these layers' weights without calling them, which would skip an adapter.
        bypassed = leaf in ("dt_proj", "out_proj") and hasattr(owner, "A_log") and "Delta" not in type(owner).__name__
        cross_attention = "encoder_attn" in parent or "crossattention" in parent  # idle without an encoder
        grouped = "Grouped" in type(module).__name__  # a block-diagonal product, which peft would take for a dense one
        return not (module is head or (experts and routes) or bypassed or cross_attention or grouped)

    return [name for name, module in modules.items() if isinstance(module, _LINEAR) and wanted(name, module)]


def _named(wanted: Sequence[str], modules: dict[str, nn.Module]) -> list[str]:
    layers = [name for name, module in modules.items() if isinstance(module, (*_LINEAR, nn.Embedding))]
    endings = sorted({name.rpartition(".")[2] for name in layers})
    for target in wanted:
        if not any(_ends_with(name, target) for name in layers):
            near = closest(target, endings)
            fix = (f"Did you mean {near}? " if near else "") + f"Its layers are {listing(endings, 20)}."
            raise InputError(f"adapter.target_modules: the language model has no layer named {target}.\n  {fix}")
    return [name for name in layers if any(_ends_with(name, target) for target in wanted)]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _short_names(targets: list[str], model: Any) -> list[str]:
    """`q_proj` for every layer's `q_proj`, where that selects the same layers."""
    endings = {name.rpartition(".")[2] for name in targets}
    selected = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    return sorted(endings) if selected == set(targets) and not expert_count(model.config) else targets


def _row_owners(model: Any, targets: list[str], rows: Sequence[int]) -> dict[str, list[int]]:
    """The embedding and an untied head, each with the rows to train, unless an adapter already reaches it."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    owners = [name for name, module in model.named_modules() if module is embedding or module is head]
    free = [name for name in owners if name not in targets]
    if rows and tied and len(free) == 1:
        cause = "adapter.target_modules: new tokens need their tied embedding rows trained."
        raise InputError(f"{cause}\n  Take the embedding and the head out of the list.")
    return {name: list(rows) for name in free if rows and not (tied and model.get_submodule(name) is head)}


def untrained_rows(model: Any, base: Base, stop_id: int, marker_ids: Sequence[int]) -> list[int]:
    """The template's tokens, if the model has not learnt to stop with its stop token; else none.

    It has not if it does not list the token as a stop, or if the token's row in the head is still as initialised:
    near zero, or a copy of another special token's.
    """
    weight = (model.get_output_embeddings() or model.get_input_embeddings()).weight.detach()
    row = weight[stop_id].float()
    others = [i for i in base.tokenizer.added_tokens_decoder if i != stop_id and i < len(weight)]
    copied = bool((torch.cosine_similarity(weight[others].float(), row[None]) > 0.999).any())
    tiny = bool(row.norm() < 0.05 * weight[:: max(1, len(weight) // 1000)].float().norm(dim=1).median())
    return list(marker_ids) if stop_id not in base.stop_ids or copied or tiny else []
