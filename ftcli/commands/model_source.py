"""Defines what the commands need of a model: a ModelSource says where it is, and a Model opens and loads it.

Every model comes with a recipe, which says how rows become its prompts. A run has the recipe that it was trained with,
and any_model.py makes a recipe for any other model.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from ftcli.build.model import make_trainable
from ftcli.build.runner import build_frozen_runner
from ftcli.build.teacher_prompts import context_fingerprint
from ftcli.build.tokenizer import base_and_merger
from ftcli.data.encode.merging import Merger
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.disk.fingerprint import value_digest, weights_digest
from ftcli.engines.devices import choose_device, idle_gpu_warning
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError
from ftcli.metrics.questions import answer_room
from ftcli.model.adapter import continue_lora
from ftcli.model.base import ModelInfo
from ftcli.model.checkpoint import load_report
from ftcli.model.grids import grids_of
from ftcli.model.loading import load_model
from ftcli.model.precision import DTYPES, choose_precision, has_bf16
from ftcli.model.quantize_for import round_once
from ftcli.model.scratch import Scratch
from ftcli.observer import Observer
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Data, Source, Task
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.sampling import TrainingSampling
from ftcli.recipe.schema import Ddp, Device, Recipe
from ftcli.recipe.trainers import Classify, Gkd, Precision, Problem
from ftcli.runs.checkpoints import CheckpointReader
from ftcli.runs.provenance import fingerprints, local_model_files
from ftcli.runs.state import DataFacts, Identity
from ftcli.training.runner import ModelRunner

C = TypeVar("C", bound=Columns)
_MICRO_BATCH_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 8192}  # where no memory plan has chosen a number
_KINDS = {
    Task.SCORED_PAIRS: "a reward model",
    Task.CLASSES: "a classifier",
    Task.RANKED: "a reranker",
    Task.EMBEDDED: "an embedding model",
}


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Says where a model's weights are, and how its prompts are built. `SavedRun` adds what only a run has."""

    name: str  # for messages and results
    recipe: Recipe  # for one process that compiles nothing and needs no server
    state: DataFacts
    step: int = 0  # of the weights
    steps: int = 1  # of the whole run
    checkpoint: Path | None = None  # that holds the weights that trained
    is_trained: bool = False  # on the recipe's data
    lacks_its_run: bool = False  # ftcli trained it, on data that is not known
    borrows_recipe: bool = False  # the recipe is another model's, with these weights in its place
    has_baked_prompt: bool = False
    is_served: bool = False  # a server has the weights, and the recipe's model only lends a tokenizer

    @property
    def identity(self) -> Identity:
        """Returns what a teacher's stored scores are found by. The weights are hashed only if there is a teacher."""
        recipe = self.recipe
        digests = dict(self.state.fingerprints)
        if isinstance(recipe.trainer, Gkd) and not self.borrows_recipe:
            digests |= fingerprints(recipe, {}, local_model_files(recipe)) | context_fingerprint(recipe)
        return Identity(recipe, digests, "", self.steps, warmup_steps=0, default_rate=0)

    @property
    def steps_per_epoch(self) -> int:
        return self.steps

    @property
    def micro_batch_tokens(self) -> int:
        given = self.recipe.trainer.micro_batch_tokens
        return _MICRO_BATCH_TOKENS[alone(self.recipe).device.type] if given == "auto" else given

    @property
    def may_have_misread_fp8(self) -> bool:
        return False

    @property
    def scores(self) -> bool:
        """Returns whether it is a reward model, which scores answers and writes none."""
        return self.recipe.trainer.task == Task.SCORED_PAIRS

    @property
    def has_head(self) -> bool:
        """Returns whether it gives labels, rankings or vectors for plain texts."""
        return self.recipe.trainer.trains_head

    @property
    def kind(self) -> str:
        """Returns what kind of model it is, in words for a message."""
        trainer = self.recipe.trainer
        if isinstance(trainer, Classify) and trainer.problem == Problem.REGRESSION:
            return "a regression model"
        return _KINDS.get(trainer.task, "a language model")

    @property
    def trained_formats(self) -> set[str]:
        """Returns the data formats of the training rows, or nothing for a model that has no run."""
        return {name for facts in self.state.train_facts.get("sources", ()) for name in facts["shapes"]}

    @property
    def has_chats(self) -> bool:
        """Returns whether it answers conversations. A run that trained on raw text alone only continues text."""
        return self.state.has_chats

    @property
    def has_images(self) -> bool:
        """Returns whether any of the run's rows had an image."""
        return self.state.has_images

    @property
    def chat_sources(self) -> list[Source]:
        """Returns the training sources with their column keys, leaving out raw text unless there is no other."""
        data = self.recipe.data
        facts = self.state.train_facts.get("sources", [])
        raw = {source["key"] for source in facts if set(source["shapes"]) == {RAW_TEXT}}
        sources = {key: data.completed(source) for key, source in data.sources("train")}
        chats = [source for key, source in sources.items() if key not in raw and not source.text]
        return chats or list(sources.values())

    def answer_room(self, cap: int | None) -> int:
        """Returns the tokens to leave for the answer when a prompt is shortened to the length limit `cap`."""
        return answer_room(self.recipe.trainer, cap, self.state.train_facts.get("long_answer"))

    def completed(self, source: Source) -> Source:
        """Fills in a source's column keys: with the recipe's for the same file, or else with its first source's."""
        data = self.recipe.data
        same = [data.completed(listed) for _, listed in data.sources() if listed.path == source.path]
        trained_on = [*same, *self.chat_sources][0]
        keys = {name: getattr(trained_on, name) for name in Columns.model_fields}
        return data.model_copy(update=keys).completed(source)

    def as_sent(self, data: Data) -> Data:
        """Returns the data section without its templates' fixed words, if the chat template adds those itself."""
        if not self.has_baked_prompt:
            return data
        bare = data.with_sources({key: self._text_alone(source) for key, source in data.sources()})
        return self._text_alone(bare)

    def _text_alone(self, columns: C) -> C:
        names = {name for name in template.columns(columns.prompt) if not name.startswith(template.LITERAL)}
        if len(names) > 1:
            cause = f"{self.name} has a baked prompt that takes one text, and these prompts have {len(names)} columns."
            raise InputError(f"{cause}\n  Use an export without --bake-prompt.")
        return columns.model_copy(update={"system": None, "prompt": f"{{{names.pop()}}}" if names else None})

    def tuned(self) -> Recipe:
        """Returns the recipe that loads the model."""
        if isinstance(self.recipe.adapter, ContinuedLora):
            return self.recipe
        return self.recipe.model_copy(update={"adapter": None})

    def untuned(self) -> Recipe:
        """Returns the recipe that loads the model as it was before training."""
        raise InputError(f"--base: {self.name} is not a run.\n  Leave the flag out, and name the model that you want.")

    def require_unchanged(self) -> None:
        """Raises if training has written the weights since they were opened."""

    def check_frozen_models_and_rewards(self, warn: Callable[[str], None]) -> None:
        """Raises if a frozen model or the user's code is not what training used."""

    def check_code(self, warn: Callable[[str], None], rewards: bool = True) -> None:
        """Raises if the user's code that training used is gone."""


def lent(recipe: Recipe) -> Recipe:
    """Returns the recipe for a model that only reads its rows: without its teacher, reference or rounding."""
    neutral = {"quantize_for": None, "teacher": None, "teacher_tokenizer": "student", "reference": None}
    return recipe.updated(
        "trainer", **{key: neutral[key] for key in neutral.keys() & type(recipe.trainer).model_fields}
    )


def for_one_process(recipe: Recipe, base_model: Path | None) -> Recipe:
    """Returns the recipe for using its model on one device here. `base_model` says where its base model is now."""
    device = Device.CPU if recipe.engine.device == Device.CPU else Device.AUTO  # a run may be used on another machine
    recipe = recipe.model_copy(update={"engine": Ddp(device=device, attention="sdpa", compile=False)})
    if recipe.trainer.server_options:
        recipe = recipe.updated("trainer", sampling=TrainingSampling(**dict(recipe.trainer.server_options.drawing)))
    if not base_model:
        return recipe
    if not (base_model / "config.json").is_file():
        raise InputError(f"--base-model: {base_model} has no config.json.\n  Give a model folder.")
    return recipe.updated("base_model", name=str(base_model.absolute()), revision=None)


def alone(recipe: Recipe) -> Ranks:
    """Returns the Ranks of a single process, on the device that the recipe chooses."""
    return Ranks(choose_device(recipe.engine.device))


@dataclass(frozen=True)
class Model:
    """A source's model, from before or after training, with its config and tokenizer. `load` reads the weights."""

    stored: ModelSource
    is_tuned: bool
    recipe: Recipe  # with the precision and the micro-batch for this machine
    base: ModelInfo
    merger: Merger

    @property
    def trained_stop_ids(self) -> list[int]:
        return self.stored.state.stop_ids or self.merger.renderer.stop_ids

    @property
    def stop_ids(self) -> list[int]:
        """Returns the stop tokens that the run trained, and then the base model's."""
        return list(dict.fromkeys([*self.trained_stop_ids, *self.base.stop_ids]))

    @cached_property
    def digest(self) -> str:
        """Returns a digest of the weights and their precision. A model on the Hub is known by its commit."""
        folders = [Path(name) for name in self.recipe.models().values() if os.path.isabs(name)]
        if self.is_tuned and self.stored.checkpoint:
            folders.append(self.stored.checkpoint)
        spec = self.base.spec
        weights = list(map(weights_digest, folders))
        rounding = spec.rounding or self.recipe.trainer.quantize_for
        return value_digest([weights, spec.revision, rounding, self.recipe.trainer.precision])

    def warn_of_misread_base(self, model: Any, warn: Callable[[str], None]) -> None:
        """Warns if the run is from a release that left FP8 to transformers, which may have read other weights."""
        if self.stored.may_have_misread_fp8 and self.is_tuned and not load_report(model).is_read_by_transformers:
            cause = f"{self.stored.name} was trained by a release that may have read its FP8 base wrongly"
            warn(f"{cause}. If its scores are not those of its training, train it again")

    def for_images(self) -> "Model":
        """Returns a copy that will load ready to be given images, even if the run had none."""
        return replace(self, base=replace(self.base, sees_images=True))

    def restore(self, model: Any, scratch: Scratch | None = None) -> Any | None:
        """Gives the loaded base what it lacks, and returns peft's wrapper if that is an adapter.

        A mapped model comes with its `scratch`. It takes a checkpoint's weights where they lie, in their own precision.
        """
        recipe = self.recipe
        adapter = None
        if self.is_tuned and self.stored.checkpoint:
            adapter = self._restore_checkpoint(model, self.stored.checkpoint, scratch)
        elif isinstance(recipe.adapter, ContinuedLora):
            adapter = continue_lora(model, self.base, recipe.adapter, [])
        served = recipe.trainer.quantize_for
        if served and (recipe.adapter or not self.is_tuned):  # a whole tuned model is rounded already
            dtype = DTYPES[recipe.trainer.precision]
            trained_in = DTYPES.get(self.stored.recipe.trainer.precision, dtype)
            if recipe.adapter and not adapter:  # the base, which training froze
                model.requires_grad_(False)
            round_once(model, served, trained_in, scratch.copy if scratch else lambda weight: weight.to(dtype))
        return adapter

    @torch.no_grad()
    def _restore_checkpoint(self, model: Any, checkpoint: Path, scratch: Scratch | None) -> Any | None:
        recipe = self.recipe
        markers = self.merger.renderer.marker_ids if self.stored.has_chats else self.stop_ids[:1]
        adapter, _ = make_trainable(model, recipe, self.base, self.stop_ids, markers, alone(recipe))
        served = recipe.trainer.quantize_for
        grids = grids_of(model, served) if served and not adapter else {}
        stored = CheckpointReader(checkpoint)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            weight = stored.read(f"weight/{name}").view_as(parameter)
            if parameter in grids:  # now, before half precision changes how it rounds
                weight = grids[parameter].rounded(weight)
                weight = scratch.copy(weight) if scratch else weight
            if scratch:
                parameter.data = weight.to(torch.promote_types(weight.dtype, parameter.dtype))
            else:
                parameter.copy_(weight)
        return adapter

    @property
    def keeps_packed(self) -> bool:
        """Returns whether the base's FP8, MXFP4 or int4 weights can stay so. `restore` may have to change them."""
        is_replaced = self.is_tuned and self.stored.checkpoint and not self.recipe.adapter
        return not (self.base.spec.unpack or self.recipe.trainer.quantize_for or is_replaced)

    def load(self, observer: Observer, teacher: ModelRunner | None = None) -> ModelRunner:
        """Loads the weights onto the device, checks them, and returns a runner that can score or sample."""
        warning = idle_gpu_warning(self.recipe.engine.device)
        if warning and self.is_tuned == self.stored.is_trained:  # a run's base does not repeat it
            observer.warn(warning)
        ranks = alone(self.recipe)
        dtype = DTYPES[self.recipe.trainer.precision]
        model = load_model(self.base, dtype, ranks.device, self.keeps_packed)
        self.restore(model)
        self.warn_of_misread_base(model, observer.warn)
        self.stored.require_unchanged()
        return build_frozen_runner(model, self.base, self.recipe, self.merger.tokens, ranks, observer, teacher, True)


def open_model(stored: ModelSource, tuned: bool = True) -> Model:
    """Opens a source's model without its weights: as it is, or else as it was before training.

    It computes in the recipe's precision, unless this device lacks that.
    """
    recipe = stored.tuned() if tuned else stored.untuned()
    device = alone(stored.recipe).device
    precision = recipe.trainer.precision
    if precision == Precision.FP8:  # that is for training steps alone
        precision = Precision.BF16
    is_gpu = device.type == "cuda"
    if precision == Precision.AUTO:
        precision = choose_precision(precision, device)
    if (precision == Precision.BF16 and not has_bf16(device)) or (precision == Precision.FP16 and not is_gpu):
        precision = choose_precision(Precision.AUTO, device) if is_gpu else Precision.FP32
    recipe = recipe.updated("trainer", precision=precision, micro_batch_tokens=stored.micro_batch_tokens)
    model = Model(stored, tuned and stored.is_trained, recipe, *base_and_merger(recipe))
    if stored.has_images:
        return model.for_images()
    return model
