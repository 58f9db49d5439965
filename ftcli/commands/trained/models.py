"""A stored run's weights in memory, before training or after."""

from dataclasses import dataclass
from typing import Any

import torch

from ftcli.build.model import build_runner, make_trainable
from ftcli.build.tokenizer import base_and_merger
from ftcli.commands.trained.stored import Stored
from ftcli.data.encode.merging import Merger
from ftcli.engines.devices import choose_device, idle_gpu_warning
from ftcli.engines.ranks import Ranks
from ftcli.forward.scorer import Scorer
from ftcli.model.adapter import continue_lora
from ftcli.model.base import Base
from ftcli.model.loading import load_model
from ftcli.model.precision import DTYPES, choose_precision, has_bf16
from ftcli.observer import Observer
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Precision
from ftcli.runs.checkpoints import open_state
from ftcli.training.micro_batches import MicroBatchRunner


def alone(recipe: Recipe) -> Ranks:
    """One process, on the device that the recipe chooses."""
    return Ranks(choose_device(recipe.engine.device))


@dataclass(frozen=True)
class Model:
    """All but its weights, which are loaded when they are asked for."""

    stored: Stored
    is_tuned: bool
    recipe: Recipe  # with the precision and the micro-batch for this machine
    base: Base
    merger: Merger

    @property
    def stop_ids(self) -> list[int]:
        """Those that were trained come first."""
        trained = self.stored.state.stop_ids or self.merger.renderer.stop_ids
        return list(dict.fromkeys([*trained, *self.base.stop_ids]))

    def restore(self, model: Any) -> Any | None:
        """Gives the loaded base what it lacks, and returns peft's wrapper if that is an adapter."""
        recipe = self.recipe
        checkpoint = self.stored.checkpoint
        if not (self.is_tuned and checkpoint):
            saved = recipe.adapter if isinstance(recipe.adapter, ContinuedLora) else None
            return saved and continue_lora(model, self.base, saved, [], hollow=False)
        markers = self.merger.renderer.marker_ids if self.stored.has_chats else self.stop_ids[:1]
        adapter, _ = make_trainable(model, recipe, self.base, self.stop_ids[0], markers, alone(recipe))
        with open_state(checkpoint) as load, torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.copy_(load(f"weight/{name}"))
        return adapter

    def load(self, observer: Observer, teacher: MicroBatchRunner | None = None) -> MicroBatchRunner:
        """Its weights on the device, checked and ready to score or sample."""
        if self.is_tuned and (warning := idle_gpu_warning(self.recipe.engine.device)):
            observer.warn(warning)
        ranks = alone(self.recipe)
        dtype = DTYPES[self.recipe.trainer.precision]
        self.restore(model := load_model(self.base, dtype, ranks.device))
        self.stored.require_unchanged()
        scorer = Scorer(model.requires_grad_(False), ranks.device, dtype).to(ranks.device)
        return build_runner(scorer, None, False, self.recipe, self.merger.tokens, ranks, observer, teacher)[0]


def open_model(stored: Stored, tuned: bool = True) -> Model:
    """It computes as the run did, unless that is half precision and this device has no such arithmetic."""
    recipe = stored.tuned() if tuned else stored.untuned()
    device = alone(stored.recipe).device
    precision = recipe.trainer.precision
    if precision != Precision.FP32 and not (has_bf16(device) if precision == Precision.BF16 else device.type == "cuda"):
        precision = Precision.FP32 if device.type != "cuda" else choose_precision(Precision.AUTO, device)
    budget = stored.state.memory.get("micro_batch_tokens", 2048)
    recipe = recipe.updated("trainer", precision=precision, micro_batch_tokens=budget)
    return Model(stored, tuned, recipe, *base_and_merger(recipe))
