"""Merges the adapters of several runs into their common base, with peft's methods.

Each method gets the adapters' whole updates, B A, a weight at a time. So the adapters may differ in their ranks and
layers, and the result is not cut down to any rank.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from peft.utils import merge_utils
from torch import Tensor

from ftcli.commands.model_source import Model, open_model
from ftcli.commands.saved_run import SavedRun
from ftcli.disk.fingerprint import value_digest, weights_digest
from ftcli.disk.kinds import Fingerprint
from ftcli.errors import InputError
from ftcli.generation.vllm_lora import adapts_embeddings
from ftcli.model.adapter import beyond_plain_lora, layers_by_weight
from ftcli.model.scratch import Scratch

MERGE = "merge"  # the key in an export's fingerprint
_DENSITY = 0.5


class Method(StrEnum):
    """Says how the updates are joined."""

    LINEAR = "linear"
    TIES = "ties"
    DARE = "dare"


@dataclass(frozen=True)
class Merge:
    """Holds the runs whose adapters are merged, with the exported run first, and how that is done."""

    runs: Sequence[SavedRun]
    method: Method
    weights: Sequence[float]
    density: float  # the share of each update's entries that ties and dare keep

    @property
    def fingerprint(self) -> Fingerprint:
        """Returns what the export records beside its first run's fingerprint."""
        others = [run.fingerprint for run in self.runs[1:]]
        return {MERGE: value_digest([others, self.method, list(self.weights), self.density])}

    @torch.no_grad()
    def apply(self, loaded: Any, scratch: Scratch) -> None:
        """Adds the merged update to the weights of the mapped base model, in place."""
        by_run = [_layers_of(open_model(run), loaded, scratch) for run in self.runs]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # for dare
            for weight in dict.fromkeys(weight for layers in by_run for weight in layers):
                weight.data = weight.data.to(torch.float32, copy=True)  # peft gives experts' updates this type
                updates = [
                    layers[weight].get_delta_weight("default") if weight in layers else torch.zeros_like(weight)
                    for layers in by_run
                ]
                weight.data = scratch.copy(weight.data.add_(self._joined(updates)))
        for run in self.runs:
            run.require_unchanged()

    def _joined(self, updates: list[Tensor]) -> Tensor:
        weights = torch.tensor(self.weights, dtype=torch.float32)
        updates = [update.contiguous() for update in updates]
        match self.method:
            case Method.LINEAR:
                return merge_utils.task_arithmetic(updates, weights)
            case Method.TIES:
                return merge_utils.ties(updates, weights, self.density)
            case Method.DARE:
                return merge_utils.dare_linear(updates, weights, self.density)


def merge_of(
    runs: Sequence[SavedRun], method: str | None, weights: Sequence[float] | None, density: float | None
) -> Merge | None:
    """Returns the merge that the flags describe, or None for a single run. It raises if the runs do not go together."""
    if len(runs) == 1:
        for flag, value in (("--merge-method", method), ("--merge-weight", weights), ("--merge-density", density)):
            if value is not None:
                raise InputError(f"{flag} is for merging.\n  Name the other runs with --merge.")
        return None
    if method not in (None, *Method):
        raise InputError(f"--merge-method: there is no {method}.\n  Write one of {', '.join(Method)}.")
    chosen = Method(method or Method.LINEAR)
    if weights is not None and not all(map(math.isfinite, weights)):
        raise InputError("--merge-weight: a weight is not finite.\n  Write a number such as 0.5.")
    if weights is not None and len(weights) != len(runs):
        raise InputError(f"--merge-weight: there are {len(runs)} runs.\n  Give a number for each, in their order.")
    if density is not None and chosen == Method.LINEAR:
        raise InputError(
            "--merge-density has no effect on the linear method, which keeps every entry.\n  "
            "Leave it out, or choose ties or dare."
        )
    if density is not None and not 0 < density < 1:
        raise InputError(f"--merge-density: {density} is not a share.\n  Write a number between 0 and 1.")
    _require_common_base(runs)
    return Merge(runs, chosen, weights or [1.0] * len(runs), density or _DENSITY)


def _require_common_base(runs: Sequence[SavedRun]) -> None:
    for index, run in enumerate(runs):
        if any(run.fingerprint == earlier.fingerprint for earlier in runs[:index]):
            raise InputError(f"--merge: the adapter of {run.name} is given twice.\n  To scale it, use --merge-weight.")
        if not (run.recipe.adapter and run.recipe.trainer.generates):
            raise InputError(f"--merge: {run.name} is not an adapter of a model that writes text.\n  Leave it out.")
        if run.recipe.trainer.quantize_for:
            cause = f"--merge: {run.name} was trained for {run.recipe.trainer.quantize_for}, which merging would undo."
            raise InputError(f"{cause}\n  Merge runs that have no trainer.quantize_for.")
    first, *others = map(_traits, map(open_model, runs))
    for run, traits in zip(runs[1:], others, strict=True):
        for name, value in traits.items():
            if value != first[name]:
                cause = f"--merge: {run.name} has another {name} than {runs[0].name}."
                raise InputError(f"{cause}\n  Merge adapters that were trained on the same model.")


def _traits(model: Model) -> dict[str, object]:
    """Returns what the merged runs must have in common, by its name in a message."""
    spec = model.base.spec
    return {
        "base model": weights_digest(Path(spec.name)) if os.path.isabs(spec.name) else (spec.name, spec.revision),
        "quantisation": spec.rounding,
        "vocabulary": model.base.tokenizer.get_vocab(),
        "chat template": model.merger.renderer.template,
    }


def _layers_of(model: Model, loaded: Any, scratch: Scratch) -> dict[Tensor, Any]:
    """Returns a run's LoRA layers by the weights that they adapt, and leaves the loaded base without them."""
    adapter = model.restore(loaded, scratch)
    assert adapter is not None
    extras = beyond_plain_lora(adapter.peft_config["default"])
    if adapts_embeddings(loaded):
        extras.append("is on the embedding or the head")
    if extras:
        cause = f"--merge: the adapter of {model.stored.name} {extras[0]}, which cannot be merged with another."
        raise InputError(f"{cause}\n  Train one run on all the data instead.")
    layers = layers_by_weight(loaded)
    adapter.unload()
    return layers
