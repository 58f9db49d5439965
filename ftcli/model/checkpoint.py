"""Accounts for every tensor of a checkpoint as transformers loads it.

transformers skips a tensor that it has no place for, and casts one of any type. Here each tensor is loaded, or is
carried to a saved model, or is known to hold nothing. Any other is an error, before a weight is read.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from ftcli.errors import InputError, listing
from ftcli.model.base import ModelInfo
from ftcli.model.structure import head_of, is_bidirectional, is_within
from ftcli.model.unpacking import PACKED_KINDS, PackedWeight, only_serves_rounding, with_packed_weights

Tensors = dict[str, Tensor | PackedWeight]
_PLAIN_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Constants that older code saved, and that the model computes from its config.
_CONSTANT = re.compile(
    r"(^|[._])(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|masked_bias|_extra_state|_float_tensor)$"
    r"|\.(attn|attention|crossattention)\.bias$|decoder\.version$"
)
# What an encoder was pretrained with, and the head of a classifier that is to get another.
_OLD_HEAD = re.compile(
    r"(cls|lm_head|lm_predictions|mask_predictions|(discriminator|generator)_\w+|vocab_\w+|predictions|sop_classifier"
    r"|head|decoder|pre_classifier|classifier|score|(\w+\.)?pooler)\.(?!layers?\.)"
)
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp[._]")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


@dataclass
class LoadReport:
    """Records what loading a checkpoint found. A loaded model keeps it as `load_report`."""

    carried: Tensors = field(default_factory=dict)  # what the model has no place for, and a saved model gets
    absent: set[str] = field(default_factory=set)  # the model's tensors that the checkpoint lacks, tied ones too
    is_read_by_transformers: bool = True  # without ftcli, transformers is known to load the same weights

    def carried_tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns copies of the carried tensors, bit for bit. Packed ones are unpacked to `dtype`."""
        return {
            name: tensor.to(dtype=dtype) if isinstance(tensor, PackedWeight) else tensor.contiguous().clone()
            for name, tensor in self.carried.items()
        }


def load_report(model: Any) -> LoadReport:
    """Returns what loading the model found, which is nothing if it was built from a config."""
    return getattr(model, "load_report", None) or LoadReport()


@contextmanager
def accounted_for(base: ModelInfo, language_model: Callable[[], Any], keeps_packed: bool = False) -> Iterator[None]:
    """Makes `from_pretrained` check the checkpoint's tensors, and read those in FP8, MXFP4 or int4.

    `language_model` builds the model without weights and with its usual head, which another head may take the place of.
    """
    stock = PreTrainedModel._load_pretrained_model
    place = f"{base.key}: {base.spec.name}"

    def load(model: Any, state_dict: Any, checkpoint_files: list[str], load_config: Any, **options: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):
            fix = "Remove its adapter files. To go on training the adapter, give it in adapter.path."
            raise InputError(f"{place} holds an adapter as well as a model.\n  {fix}")
        stored = _read(_with_shards_beside(checkpoint_files), place)
        is_packed = base.dequantised_from in PACKED_KINDS
        tensors: Tensors = dict(stored)
        if is_packed:
            tensors = with_packed_weights(stored, base.quantization_config, place)
        transforms = load_config.weight_mapping or []
        targets = _targets(tensors, model, transforms)
        _require_plain_types(tensors, targets, model, load_config.hf_quantizer, place)
        repeated = _repeated(tensors, targets, place)

        unused = {name: tensor for name, tensor in tensors.items() if name not in targets}
        unused = _without_dispensable(unused, model, transforms, is_packed)
        carried = unused if base.spec.unused_tensors == "carry" else _to_carry(unused, model, base)
        unknown = unused.keys() - carried.keys()
        if base.head:
            unknown = {name for name in unknown if not _OLD_HEAD.match(name)}
        if unknown and base.head and not is_bidirectional(base.config):  # what only the language model knows
            whole = language_model()
            unknown -= _targets(unknown, whole, get_model_conversion_mapping(whole)).keys()
            unknown -= _to_carry(unused, whole, base).keys()
        _require_none_unused(unknown, model, base)

        used = {name: tensors[name] for name in targets if name not in repeated}
        if base.replaces_head:
            output_layer = [name for name, module in model.named_modules() if module is head_of(model)]
            used = {name: tensor for name, tensor in used.items() if not is_within(targets[name].name, output_layer)}
        for name, weight in used.items():
            if keeps_packed and isinstance(weight, PackedWeight):
                used[name] = replace(weight, stays_packed=True)
        result, offloaded = stock(model, used, checkpoint_files, load_config, **options)
        _require_none_unused(result.unexpected_keys, model, base)
        _require_fitting_shapes(result, place)
        is_usual = all(weight.is_read_by_transformers for weight in used.values() if isinstance(weight, PackedWeight))
        model.load_report = LoadReport(carried, set(result.missing_keys), is_usual)
        return result, offloaded

    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load)):
        yield


def unreported_missing(model: Any) -> set[str]:
    """Returns the trainable weights that started random. A model's class can keep transformers from reporting them."""
    absent = load_report(model).absent - set(model._keys_to_ignore_on_save or ())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {parameter for name, parameter in parameters.items() if name not in absent}
    return {name for name, parameter in parameters.items() if parameter.requires_grad and parameter not in loaded}


def _with_shards_beside(files: list[str]) -> list[str]:
    """Adds the shards of an index beside a single file. transformers prefers the file, which may be the older."""
    index = Path(f"{files[0]}.index.json")
    if not index.is_file():
        return files
    shards = {index.with_name(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
    return [*files, *(str(shard) for shard in sorted(shards) if shard.is_file() and str(shard) not in files)]


def _read(files: list[str], place: str) -> dict[str, Tensor]:
    """Returns the tensors as views of their files. transformers would let a later file override an earlier one."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        for name, tensor in load_state_dict(file).items():
            if not _are_equal(tensors.setdefault(name, tensor), tensor):
                fix = "Download or save it again, into an empty folder."
                raise InputError(f"{place} holds {name} in two files, with different values.\n  {fix}")
    return tensors


def _are_equal(first: Tensor | PackedWeight, second: Tensor | PackedWeight) -> bool:
    return first is second or torch.equal(first.to(dtype=torch.float64), second.to(dtype=torch.float64))


@dataclass(frozen=True)
class _Target:
    """Names the model's tensor that a stored tensor goes to."""

    name: str
    is_converted: bool  # the stored tensor may be only a part of it, as one expert is of a stack


def _targets(
    names: Collection[str], model: Any, transforms: list[Any], places: dict[str, Tensor] | None = None
) -> dict[str, _Target]:
    """Returns where transformers' renaming puts each stored tensor, among `places` or else the model's state dict."""
    if places is None:
        places = model.state_dict()
    transforms = copy.deepcopy(transforms)  # some remember the names that they have seen, in this order
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    targets = {}
    for name in sorted(names, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, places)
        if target not in places and name in places:
            target, pattern = name, None
        if target in places:
            targets[name] = _Target(target, is_converted=pattern is not None)
    return targets


def _without_dispensable(unused: Tensors, model: Any, transforms: list[Any], is_packed: bool) -> Tensors:
    """Returns the tensors but for old constants, buffers that the model computes, and scales for activations."""
    computed = _targets(unused, model, transforms, dict(model.named_buffers(remove_duplicate=False)))
    return {
        name: tensor
        for name, tensor in unused.items()
        if not (name in computed or _CONSTANT.search(name) or (is_packed and only_serves_rounding(name, tensor)))
    }


def _to_carry(unused: Tensors, model: Any, base: ModelInfo) -> Tensors:
    """Returns the layers for multi-token prediction, and the parts that the model's class says it does without."""
    declared = model._keys_to_ignore_on_load_unexpected or ()
    depth = getattr(base.text_config, "num_hidden_layers", 0)
    counts = (getattr(base.text_config, key, None) or 0 for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    layer_of = {}
    for name in unused:
        numbered = _LAYER.search(name)
        if numbered:
            layer_of[name] = int(numbered[1])
    # The prediction layers are numbered after the model's. The config counts them, or their eh_proj shows them.
    predicting = set(range(depth, depth + max(counts)))
    predicting |= {layer for name, layer in layer_of.items() if layer >= depth and ".eh_proj." in name}
    return {
        name: tensor
        for name, tensor in unused.items()
        if layer_of.get(name) in predicting
        or _PREDICTION_MODULE.search(name)
        or any(re.search(pattern, name) for pattern in declared)
    }


def _repeated(tensors: Tensors, targets: dict[str, _Target], place: str) -> set[str]:
    """Returns the tensors that repeat another under a second name. Of two that differ, transformers would take one."""
    sources = defaultdict(list)
    for name, target in targets.items():
        sources[target.name].append(name)
    repeated = set()
    for target_name, (first, *others) in sources.items():
        for other in others:
            converted = (targets[first].is_converted, targets[other].is_converted)
            if all(converted):  # each is a part of the target
                continue
            if any(converted) or not _are_equal(tensors[first], tensors[other]):
                raise InputError(f"{place} has both {first} and {other} for {target_name}.\n  Remove one of the two.")
            repeated.add(other)
    return repeated


def _require_plain_types(tensors: Tensors, targets: dict[str, _Target], model: Any, quantizer: Any, place: str) -> None:
    """Raises an InputError for quantised codes that transformers would cast as if they were a weight's values."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, target in targets.items():
        tensor = tensors[name]
        parameter = parameters.get(target.name)
        if isinstance(tensor, PackedWeight) or tensor.dtype in _PLAIN_TYPES or parameter is None:
            continue
        if quantizer and quantizer.pre_quantized and quantizer.param_needs_quantization(model, target.name):
            continue  # bitsandbytes reads it
        if parameter.is_floating_point():
            kind = str(tensor.dtype).removeprefix("torch.")
            cause = f"{place} stores {name} as {kind}, which its config.json does not explain."
            raise InputError(f"{cause}\n  Restore its quantization_config, or give the unquantised checkpoint.")


def _require_none_unused(names: Collection[str], model: Any, base: ModelInfo) -> None:
    """Raises an InputError if there are `names`: stored tensors that the model has no place for."""
    if not names:
        return
    cause = f"{base.key}: {base.spec.name} holds {listing(sorted(names), 3)}, which {type(model).__name__} would leave"
    fix = f"Check its config.json. If the model does without them, set {base.key}.unused_tensors to carry."
    if any("scale" in name for name in names):
        fix = "They may scale its weights in a way that ftcli does not read. Give the unquantised checkpoint."
    raise InputError(f"{cause} unused.\n  {fix}")


def _require_fitting_shapes(result: Any, place: str) -> None:
    """Raises an InputError that names a tensor of the wrong shape, which transformers does only in its log."""
    fix = "Give it the config.json that it was made with."
    if result.mismatched_keys:
        name, stored, wanted = min(result.mismatched_keys)
        if name.startswith(("score.", "classifier.")):
            fix = "A reward model or a reranker gives one score. Give a language model, or a classifier with one label."
        raise InputError(f"{place} has {name} of shape {list(stored)}, and the model needs {list(wanted)}.\n  {fix}")
    if result.conversion_errors:
        raise InputError(f"{place} has tensors that cannot be assembled into {min(result.conversion_errors)}.\n  {fix}")
