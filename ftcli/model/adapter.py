"""Adds LoRA to a model through peft, loads a saved adapter, and merges one into the weights."""

import copy
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import Linear, LoraLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

from ftcli.errors import InputError, first_line, listing
from ftcli.model.adapter_names import AdapterNames
from ftcli.model.base import ModelInfo, explained, saves_embeddings, trained_rows
from ftcli.model.loading import has_text_only_class, load_dequantised, load_model
from ftcli.model.packed.weights import packed_weights, unpack
from ftcli.model.structure import head_modules, is_on_meta_device, is_within, modules_of, shape_of
from ftcli.model.targets import (
    adapted_experts,
    adapted_layers,
    ends_with,
    row_owners,
    saved_modules,
    short_names,
    tied_ends,
)
from ftcli.model.vision import tower_layers, trained_whole
from ftcli.recipe.models import BaseModel, ContinuedLora, Lora
from ftcli.recipe.trainers import TrainVision


def add_lora(
    model: Any, base: ModelInfo, lora: Lora, token_rows: Sequence[int], vision: TrainVision = TrainVision.NONE
) -> Any:
    """Adds a new LoRA adapter to `model`, in place. Returns peft's wrapper, which is needed only to save.

    `token_rows` are the ids of the tokens whose embedding rows train as well.
    """
    saved = saved_modules(model, lora)
    targets = adapted_layers(model, lora, saved)
    if vision == TrainVision.TOWER:
        targets += tower_layers(model)
    projectors = trained_whole(model, vision, has_adapter=True)
    # On the checkpoint's text part alone, which names its layers otherwise, endings would match and load nothing.
    names = targets if has_text_only_class(base) else short_names(targets, model)
    config = LoraConfig(
        task_type=_task_type(base),
        r=lora.r,
        lora_alpha=int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=names,
        target_parameters=adapted_experts(model, lora, saved) or None,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        modules_to_save=short_names(saved, model) + projectors or None,
        ensure_weight_tying=bool(set(tied_ends(model)) & set(saved)),
        trainable_token_indices=row_owners(model, targets + saved, token_rows) or None,
    )
    wrapper = _attach(model, base, config, "adapter.target_modules")
    _give_zero_rows_a_direction(model)
    # peft shortens a long list to endings, which on loading it may take to mean fused experts as well.
    wrapper.peft_config["default"].target_modules = set(names)
    return wrapper


def _task_type(base: ModelInfo) -> str | None:
    """Returns peft's task type. With None, peft records the model's class, and every AutoPeftModel loads that."""
    if base.head or has_text_only_class(base):
        return None
    return "CAUSAL_LM"


@torch.no_grad()
def _give_zero_rows_a_direction(model: Any) -> None:
    """Makes LoRA's B non-zero for rows of zeros, such as a padding token's, which DoRA would divide by 0.

    Such a row's magnitude is 0, so its output stays zero.
    """
    for layer in lora_layers(model):
        for name, magnitudes in layer.lora_magnitude_vector.items():
            if name in layer.lora_B:
                layer.lora_B[name].weight.masked_fill_(magnitudes.weight[:, None] == 0, 0.01)


def add_lora_like(model: Any, base: ModelInfo, lora: ContinuedLora, token_rows: Sequence[int]) -> Any:
    """Adds a saved adapter's layers to `model`, in place, without loading their weights. Returns peft's wrapper."""
    with explained(BaseModel(name=str(lora.path)), "adapter.path"):
        config: Any = LoraConfig.from_pretrained(str(lora.path))
    AdapterNames(model).translate(config, _saved_weights(lora))
    config.task_type = _task_type(base)
    config.inference_mode = False
    config.lora_dropout = lora.dropout
    config.base_model_name_or_path = None
    missing_rows = set(token_rows) - trained_rows(config.trainable_token_indices)
    if missing_rows and not saves_embeddings(config.modules_to_save):
        cause = "adapter.path: the template or the new tokens need embedding rows that this adapter does not train."
        raise InputError(f"{cause}\n  Use the template that it was trained with, or start a new adapter.")
    if base.head:  # what it did to the old head has no place under the new one
        config.ensure_weight_tying = False
        config.modules_to_tie = None
        rows = config.trainable_token_indices
        if isinstance(rows, dict):
            names = [name for name, _ in model.named_modules()]
            kept = {ending: ids for ending, ids in rows.items() if any(ends_with(name, ending) for name in names)}
            config.trainable_token_indices = kept or None
    return _attach(model, base, config, "adapter.path")


def continue_lora(model: Any, base: ModelInfo, lora: ContinuedLora, token_rows: Sequence[int]) -> Any:
    """Adds a saved adapter to `model`, in place, and returns peft's wrapper. It raises if the adapter does not fit.

    A model on the meta device gets the adapter's layers, without their weights.
    """
    is_meta = is_on_meta_device(model)
    names = AdapterNames(model)
    wrapper = add_lora_like(model, base, lora, token_rows)
    weights = {names.weight(name): value for name, value in _saved_weights(lora).items()}
    if base.head:  # a classifier has no place for what the adapter did to the old head
        body = f"base_model.model.{model.base_model_prefix}."
        weights = {name: value for name, value in weights.items() if name.startswith(body)}

    # Beside an adapter, peft saves spare copies of whole modules, and the base's embeddings if they have LoRA.
    wanted = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    frozen = wrapper.state_dict()

    def is_in_the_base(name: str) -> bool:
        return name in frozen and (is_meta or torch.equal(frozen[name], weights[name].to(frozen[name].dtype)))

    for name in weights.keys() - wanted.keys():
        is_spare = re.sub(r"\.(original_module|modules_to_save(\.default)?)\.", ".", name) in wanted
        if is_spare or is_in_the_base(name):
            del weights[name]

    misfits = wanted.keys() ^ weights.keys()
    misfits |= {name for name in wanted.keys() & weights.keys() if wanted[name].shape != weights[name].shape}
    if misfits:
        cause = f"adapter.path: {lora.path} does not fit {base.spec.name}, at {listing(sorted(misfits), 2)}."
        raise InputError(f"{cause}\n  Give the model that it was trained on in base_model.")
    if not is_meta:
        set_peft_model_state_dict(wrapper, weights)
    return wrapper


def _saved_weights(lora: ContinuedLora) -> dict[str, Tensor]:
    if not any(lora.path.glob("adapter_model.*")):  # peft would look for them on the Hub
        raise InputError(f"adapter.path: {lora.path} has no adapter_model.safetensors.\n  Give a whole adapter.")
    with explained(BaseModel(name=str(lora.path)), "adapter.path"):
        return dict(load_peft_weights(str(lora.path), device="cpu"))


def _attach(model: Any, base: ModelInfo, config: Any, key: str) -> Any:
    """Adds the layers that a LoraConfig describes, and returns peft's wrapper. `key` names the setting in errors."""
    saved = copy.copy(config.modules_to_save)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`")  # said of the config alone
            wrapper: Any = get_peft_model(model, config, revision=base.spec.revision)
    except ValueError as error:
        raise InputError(f"{key}: {first_line(error)}\n  Choose layers that the model has.") from error
    config.modules_to_save = saved  # peft takes a tied head off the list, and then cannot tie GPT-2's when it loads
    for module in head_modules(model).values():
        module.requires_grad_()
    unpack(model, [weight for weight in packed_weights(model).values() if weight.requires_grad])
    for parameter in model.parameters():
        if parameter.requires_grad:  # in half precision, small updates would be rounded away
            parameter.data = parameter.data.float()
    return wrapper


def can_switch_off(model: Any, adapter: Lora | ContinuedLora | None) -> bool:
    """Returns whether setting LoRA's scale to 0 gives the model from before training, which is the usual reference.

    It does only under a new adapter that trains nothing else, such as DoRA's magnitudes or whole modules.
    """
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    return isinstance(adapter, Lora) and all(re.search(r"\.lora_(embedding_)?[AB]\.", name) for name in trained)


def beyond_plain_lora(config: Any) -> list[str]:
    """Returns a phrase for each thing that an adapter with this LoraConfig trains besides LoRA's two matrices."""
    extras = {
        "is DoRA": config.use_dora,
        "trains whole modules": config.modules_to_save,
        "trains rows of the embedding, for new tokens or a new stop token": config.trainable_token_indices,
        "trains biases": config.bias != "none" or config.lora_bias,
    }
    return [what for what, applies in extras.items() if applies]


@contextmanager
def switched_off(model: Any) -> Iterator[None]:
    """Sets LoRA's scale to 0 inside the block, so that the adapter adds nothing.

    peft's `disable_adapter` would also freeze weights, which sharded engines do not expect.
    """
    scalings = [layer.scaling for layer in lora_layers(model)]
    kept = [dict(scaling) for scaling in scalings]
    for scaling in scalings:
        scaling.update(dict.fromkeys(scaling, 0.0))
    try:
        yield
    finally:
        for scaling, values in zip(scalings, kept, strict=True):
            scaling.update(values)


def stand_ins_for_zeros(model: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each LoRA matrix that starts at zero, with random values that a check can put in its place.

    The values move the layer's output by a few percent.
    """
    rng = torch.Generator().manual_seed(0)
    for layer in lora_layers(model):
        matrices = [*(linear.weight for linear in layer.lora_B.values()), *layer.lora_embedding_A.values()]
        size = 0.05 / (layer.scaling["default"] * layer.r["default"] ** 0.5)
        for matrix in matrices:
            if matrix.requires_grad:
                yield matrix, size * torch.randn(shape_of(matrix), generator=rng)


def merged(base: ModelInfo, adapter: Any, weights: dict[str, Tensor], trained_in: torch.dtype) -> Any:
    """Loads the base model again, in fp32 on the CPU, and returns it with the adapter's trained `weights` merged in.

    A base that was trained quantised has the rounded weights that training saw.
    """
    if base.spec.is_rounded:
        model = load_dequantised(base, trained_in, torch.float32)
    else:
        model = load_model(base, torch.float32)
    wrapper = _attach(model, base, copy.deepcopy(adapter.peft_config["default"]), "adapter")
    loaded = model.load_state_dict(weights, strict=False)
    assert not loaded.unexpected_keys
    return folded(wrapper)


def lora_layers(module: Any) -> list[Any]:
    """Returns the LoRA layers in a module. Each has a `merge`, which adds its update to the weight that it adapts."""
    return list(modules_of(module, LoraLayer).values())


def layers_by_weight(model: Any) -> dict[Tensor, Any]:
    """Returns each weight that has LoRA, with the layer that adapts it."""
    return {
        getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")): layer
        for layer in lora_layers(model)
    }


def folded(wrapper: Any, later: Collection[Any] = ()) -> Any:
    """Merges the adapter into the weights, in place, and returns the plain model.

    Only the weights that the adapter has changed then require a gradient.
    The LoRA layers in `later` are only taken out of the model, and are the caller's to merge.
    """
    model = wrapper.get_base_model()
    _require_unshared_weights(model)
    changed = modules_of(model, LoraLayer | AuxiliaryTrainingWrapper)
    for name, layer in changed.items():
        if layer in later and not name.endswith(".base_layer"):  # experts have one layer inside another
            model.set_submodule(name, layer.get_base_layer())
    _untie_adapted_ends(wrapper)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model with `tie_word_embeddings=True`|Input and output embeddings")
        model = wrapper.merge_and_unload()
    _tie_ends_if_equal(model)
    model.requires_grad_(False)
    changed |= head_modules(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_within(name, changed):
            parameter.requires_grad_()
    return model


def _untie_adapted_ends(wrapper: Any) -> None:
    """Gives a tied head a copy of the weight, if it or the embedding has LoRA, which must change only that end."""
    ends: list[Any] = [wrapper.get_input_embeddings(), wrapper.get_output_embeddings()]
    if not any(isinstance(end, LoraLayer) for end in ends):
        return
    embedding, head = (getattr(end, "base_layer", end) for end in ends)
    if head is not None and head.weight is embedding.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _tie_ends_if_equal(model: Any) -> None:
    """Ties the head to the embedding if their values are equal, and otherwise marks them untied in the config."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if head is None:
        return
    if torch.equal(head.weight, embedding.weight):
        head.weight = embedding.weight
    else:
        model.config.tie_word_embeddings = False
        model.config.get_text_config(decoder=True).tie_word_embeddings = False


def _require_unshared_weights(model: Any) -> None:
    """Raises an InputError if two adapted layers share a weight, as Zamba's do. It cannot hold both updates."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    owners: dict[Tensor, str] = {}
    for name, layer in modules_of(model, Linear).items():
        if layer in ends:
            continue
        first = owners.setdefault(layer.weight, name)
        if first != name:
            cause = f"{name} shares its weight with {first}, so their adapters cannot be merged."
            raise InputError(f"{cause}\n  Serve the adapter as it is, or leave these out of adapter.target_modules.")


def untrained_rows(model: Any, base: ModelInfo, stop_id: int, marker_ids: Sequence[int]) -> list[int]:
    """Returns `marker_ids`, the chat template's tokens, if the model has not learnt its stop token; else nothing.

    It has not if it does not list the token as a stop, or if the token's row in the head is still as initialised:
    near zero, or a copy of another special token's.
    """
    weight = (model.get_output_embeddings() or model.get_input_embeddings()).weight.detach()
    row = weight[stop_id].float()
    others = [other for other in base.tokenizer.added_tokens_decoder if other != stop_id and other < len(weight)]
    is_copy = (torch.cosine_similarity(weight[others].float(), row[None]) > 0.999).any()
    sample = weight[:: max(1, len(weight) // 1000)].float()
    is_near_zero = row.norm() < 0.05 * sample.norm(dim=1).median()
    if stop_id not in base.stop_ids or is_copy or is_near_zero:
        return list(marker_ids)
    return []
