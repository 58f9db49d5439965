"""Opens a run's model or one of its checkpoints, for the commands that use it: first its files, then its weights."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ftcli.build.model import make_trainable
from ftcli.build.runner import build_frozen_runner
from ftcli.build.tokenizer import base_and_merger
from ftcli.data.encode.merging import Merger
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.disk.fingerprint import WEIGHTS, file_digest, weights_digest
from ftcli.disk.kinds import MANIFEST, Fingerprint
from ftcli.engines.devices import choose_device, idle_gpu_warning
from ftcli.engines.ranks import Ranks
from ftcli.errors import InputError, RunError
from ftcli.metrics.questions import answer_room
from ftcli.model.adapter import continue_lora
from ftcli.model.base import ModelInfo
from ftcli.model.checkpoint import load_report
from ftcli.model.loading import load_model
from ftcli.model.precision import DTYPES, choose_precision, has_bf16
from ftcli.observer import Observer
from ftcli.recipe.data import Columns, Source, Task
from ftcli.recipe.locations import relocated
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.sampling import TrainingSampling
from ftcli.recipe.schema import Ddp, Device, Recipe
from ftcli.recipe.trainers import Precision
from ftcli.runs.checkpoints import CheckpointReader, DamagedError, read_progress
from ftcli.runs.folder import RunFolder, open_run
from ftcli.runs.identity import model_change, model_digests
from ftcli.runs.provenance import code_digests
from ftcli.runs.state import RunState
from ftcli.training.runner import ModelRunner

_FREE_TO_EDIT = ("README.md", "generation_config.json")  # in model/


@dataclass(frozen=True)
class SavedRun:
    """A run's final model or one of its checkpoints, on the disk."""

    folder: RunFolder
    state: RunState  # as in run.json
    recipe: Recipe  # as it was trained, but for one process that compiles nothing and needs no server
    step: int
    checkpoint: Path | None  # None for the run's final model
    files: list[tuple[str, int, int]]  # of those weights, when they were opened; see `require_unchanged`
    _verified: set[str] = field(default_factory=set)  # keys whose files need not be hashed again

    @property
    def path(self) -> Path:
        return self.checkpoint or self.folder.path

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Returns what an export or an evaluation records of these weights."""
        return {WEIGHTS: weights_digest(self.checkpoint or self.folder.model)}

    @property
    def scores(self) -> bool:
        """Returns whether it is a reward model, which scores answers and writes none."""
        return self.recipe.trainer.task == Task.SCORED_PAIRS

    @property
    def has_chats(self) -> bool:
        """Returns whether the run trained on any conversation, and not on raw text alone."""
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

    @property
    def steps_per_epoch(self) -> int:
        """Returns the steps in an epoch. A run on a stream, or with no record of its rows, counts as one epoch."""
        trainer = self.recipe.trainer
        rows: int = sum(source["per_epoch"] for source in self.state.train_facts.get("sources", []))
        if not rows or self.recipe.data.streams:
            return self.state.steps
        return math.ceil(rows / trainer.batch_size) * trainer.updates_per_batch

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

    def require_unchanged(self) -> None:
        """Raises if the weights have been written since they were opened.

        Nothing keeps `train` out of the folder, so a command calls this after it has read them.
        """
        if _weight_files(self.checkpoint or self.folder.model) != self.files:
            cause = f"{self.folder.path} was trained again while this command was reading it."
            raise RunError(f"{cause}\n  Run the command again once training has ended.")

    def check_frozen_models_and_rewards(self, warn: Callable[[str], None]) -> None:
        """Raises if a local frozen model is gone or is not the one that training used. It checks the code too."""
        for key, spec in self.recipe.frozen_models().items():
            if os.path.isabs(spec.name):
                self._require_same(key, Path(spec.name), "Put that model back.")
        self.check_code(warn)

    def check_code(self, warn: Callable[[str], None], rewards: bool = True) -> None:
        """Raises if the file of a tool, the environment or (with `rewards`) a reward is gone. A changed one warns."""
        for key, path in self.recipe.code_files().items():
            if not rewards and key.startswith("trainer.rewards"):
                continue
            if not path.is_file():
                raise InputError(f"{self.folder.path} needs the file of its {key}, {path}.\n  Put it back.")
            if any(self.state.fingerprints.get(name, now) != now for name, now in code_digests(key, path).items()):
                warn(f"{path} has changed since training")

    def tuned(self) -> Recipe:
        """Returns the recipe that loads the trained model.

        The final model brings its tokenizer and template. A checkpoint has only the weights that trained, so its
        recipe is that of the start, and `Model.restore` adds them.
        """
        if self.checkpoint:
            return self.untuned()
        recipe = self.recipe
        model = self.folder.model.absolute()
        if recipe.preprocessing.replaces_template:
            recipe = recipe.updated("preprocessing", chat_template="auto")
        if recipe.adapter and not self.scores:
            self._require_base()
            return recipe.model_copy(update={"adapter": ContinuedLora(path=model)})
        whole = recipe.base_model.at(model)
        return recipe.model_copy(update={"base_model": whole, "adapter": None})

    def untuned(self) -> Recipe:
        """Returns the recipe that loads the model as it was before training, with the run's template and tokens."""
        recipe = self.recipe
        template = self.recipe.preprocessing.chat_template
        self._require_base()
        if isinstance(recipe.adapter, ContinuedLora):
            self._require_same("adapter.path", recipe.adapter.path, "Put it back.")
        saved = self.folder.model / "chat_template.jinja"
        if recipe.preprocessing.replaces_template and saved.is_file():
            return recipe.updated("preprocessing", chat_template=saved)
        if isinstance(template, Path):
            self._require_same("preprocessing.chat_template", template, "Put it back.")
        return recipe

    def _require_base(self) -> None:
        """Raises unless a local base model is the one that training used.

        A model from the Hub is pinned to its commit, and a local copy of it cannot be checked.
        """
        name = self.recipe.base_model.name
        fix = "Say where that model is now, with --base-model."
        if os.path.isabs(name) and os.path.isabs(self.state.recipe["base_model"]["name"]):
            self._require_same("base_model", Path(name), fix)

    def _require_same(self, key: str, path: Path, fix: str) -> None:
        """Raises unless the file or model at `path` has the fingerprint that the run recorded for `key`."""
        if key in self._verified:
            return
        if not path.exists():
            raise InputError(f"{self.folder.path} needs its {key}, {path}, which does not exist.\n  {fix}")
        if path.is_file():
            change = "has other contents" if file_digest(path) != self.state.fingerprints[key] else ""
        else:
            change = model_change(self.state.identity, key, model_digests(path))
        if change:
            raise InputError(f"{path} is not the {key} that {self.folder.path} was trained with: it {change}.\n  {fix}")
        self._verified.add(key)


def open_saved_run(
    path: Path, base_model: Path | None = None, warn: Callable[[str], None] = lambda text: None
) -> SavedRun:
    """Opens a run's folder, its model or one of its checkpoints, and checks it without loading any weights.

    `base_model` says where the run's base model is now, if that has moved.
    """
    folder, state = open_run(path)
    recipe = relocated(state.identity.recipe, folder.path)
    device = Device.CPU if recipe.engine.device == Device.CPU else Device.AUTO  # a run may be used on another machine
    recipe = recipe.model_copy(update={"engine": Ddp(device=device, attention="sdpa", compile=False)})
    if recipe.trainer.server_options:
        recipe = recipe.updated("trainer", sampling=TrainingSampling(**dict(recipe.trainer.server_options.drawing)))
    if base_model:
        if not (base_model / "config.json").is_file():
            raise InputError(f"--base-model: {base_model} has no config.json.\n  Give a model folder.")
        recipe = recipe.updated("base_model", name=str(base_model.absolute()), revision=None)
    if folder.checkpoints.holds(path):
        files = _weight_files(path)
        try:
            return SavedRun(folder, state, recipe, read_progress(path).step, path, files)
        except DamagedError as error:
            raise InputError(f"{path} is not a whole checkpoint: {error}.\n  Give another.") from error
    files = _weight_files(folder.model)
    stored = SavedRun(folder, state, recipe, _model_step(folder, state, warn), None, files)
    if folder.state() != state:
        return open_saved_run(path, base_model, warn)  # `train` has just changed it
    return stored


def _model_step(folder: RunFolder, state: RunState, warn: Callable[[str], None]) -> int:
    """Returns the step of the weights in model/, and raises if they are missing or any byte of them is damaged.

    A run that is being made longer still has the model of its earlier end.
    """
    steps = folder.checkpoints.steps()
    manifest = folder.model_manifest()
    other = ""
    if steps:
        other = f", or give a checkpoint, as in {folder.checkpoints.path(steps[0])}"
    if not state.model_step or not folder.has_model():
        cause = f"{folder.path} has no model yet: its status is {state.status}."
        if state.status == "finished":
            cause = f"The weights in {folder.model} are gone."
        raise InputError(f"{cause}\n  Let `ftcli train` finish it{other}.")
    fault = manifest.fault(lambda name: name not in _FREE_TO_EDIT)
    if fault:
        fix = f"Restore it from a copy{other}. If the change is meant, delete {folder.model / MANIFEST}."
        raise InputError(f"{folder.model} is damaged: {fault}.\n  {fix}")
    step = manifest.step or state.model_step
    if state.status != "finished":
        warn(f"The run has gone on since, and its status is {state.status}. This is its model of step {step:,}")
    return step


def _weight_files(folder: Path) -> list[tuple[str, int, int]]:
    """Returns the name, inode and time of writing of each file of weights in a folder."""
    with suppress(FileNotFoundError):
        return sorted((path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.safetensors"))
    return []


def alone(recipe: Recipe) -> Ranks:
    """Returns the Ranks of a single process, on the device that the recipe chooses."""
    return Ranks(choose_device(recipe.engine.device))


@dataclass(frozen=True)
class Model:
    """A saved run's model, from before or after training, with its config and tokenizer. `load` reads the weights."""

    stored: SavedRun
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

    def warn_of_misread_base(self, model: Any, warn: Callable[[str], None]) -> None:
        """Warns if the run is from a release that left FP8 to transformers, which may have read other weights."""
        if self.stored.state.may_have_misread_fp8 and self.is_tuned and not load_report(model).is_read_by_transformers:
            cause = f"{self.stored.folder.path} was trained by a release that may have read its FP8 base wrongly"
            warn(f"{cause}. If its scores are not those of its training, train it again")

    def for_images(self) -> "Model":
        """Returns a copy that will load ready to be given images, even if the run had none."""
        return replace(self, base=replace(self.base, sees_images=True))

    def restore(self, model: Any, is_mapped: bool = False) -> Any | None:
        """Gives the loaded base what it lacks, and returns peft's wrapper if that is an adapter.

        A mapped model takes a checkpoint's weights where they lie, in their own precision.
        """
        recipe = self.recipe
        checkpoint = self.stored.checkpoint
        if not (self.is_tuned and checkpoint):
            if isinstance(recipe.adapter, ContinuedLora):
                return continue_lora(model, self.base, recipe.adapter, [])
            return None
        markers = self.merger.renderer.marker_ids if self.stored.has_chats else self.stop_ids[:1]
        adapter, _ = make_trainable(model, recipe, self.base, self.stop_ids[0], markers, alone(recipe))
        stored = CheckpointReader(checkpoint)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and is_mapped:
                    parameter.data = stored.read(f"weight/{name}").view_as(parameter)
                elif parameter.requires_grad:
                    parameter.copy_(stored.read(f"weight/{name}").view_as(parameter))
        return adapter

    def load(self, observer: Observer, teacher: ModelRunner | None = None) -> ModelRunner:
        """Loads the weights onto the device, checks them, and returns a runner that can score or sample."""
        warning = idle_gpu_warning(self.recipe.engine.device)
        if self.is_tuned and warning:
            observer.warn(warning)
        ranks = alone(self.recipe)
        dtype = DTYPES[self.recipe.trainer.precision]
        model = load_model(self.base, dtype, ranks.device)
        self.restore(model)
        self.warn_of_misread_base(model, observer.warn)
        self.stored.require_unchanged()
        return build_frozen_runner(model, self.base, self.recipe, self.merger.tokens, ranks, observer, teacher, True)


def open_model(stored: SavedRun, tuned: bool = True) -> Model:
    """Opens a saved run's model without its weights: the trained one, or the one that training began with.

    It computes in the run's precision, unless this device lacks that.
    """
    recipe = stored.tuned() if tuned else stored.untuned()
    device = alone(stored.recipe).device
    precision = recipe.trainer.precision
    if precision == Precision.FP8:  # that is for training steps alone
        precision = Precision.BF16
    is_gpu = device.type == "cuda"
    if (precision == Precision.BF16 and not has_bf16(device)) or (precision == Precision.FP16 and not is_gpu):
        precision = choose_precision(Precision.AUTO, device) if is_gpu else Precision.FP32
    budget = stored.state.memory["micro_batch_tokens"]
    recipe = recipe.updated("trainer", precision=precision, micro_batch_tokens=budget)
    model = Model(stored, tuned, recipe, *base_and_merger(recipe))
    if stored.has_images:
        return model.for_images()
    return model
