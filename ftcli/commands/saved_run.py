"""Opens a run's model or one of its checkpoints, and checks that the files that it needs are unchanged."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from ftcli.commands.model_source import ModelSource, for_one_process
from ftcli.disk.fingerprint import WEIGHTS, file_digest, weights_digest
from ftcli.disk.kinds import MANIFEST, Fingerprint
from ftcli.errors import InputError, RunError
from ftcli.recipe.locations import relocated
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Recipe
from ftcli.runs.checkpoints import DamagedError, read_progress
from ftcli.runs.folder import RunFolder, open_run
from ftcli.runs.identity import model_change, model_digests
from ftcli.runs.provenance import code_digests
from ftcli.runs.state import Identity, RunState

_FREE_TO_EDIT = ("README.md", "generation_config.json")  # in model/


@dataclass(frozen=True, kw_only=True)
class SavedRun(ModelSource):
    """A run's final model or one of its checkpoints, on the disk."""

    folder: RunFolder
    state: RunState  # as in run.json
    files: list[tuple[str, int, int]]  # of its weights, when they were opened; see `require_unchanged`
    is_trained: bool = True
    _verified: set[str] = field(default_factory=set)  # keys whose files need not be hashed again

    @property
    def identity(self) -> Identity:
        return self.state.identity

    @property
    def micro_batch_tokens(self) -> int:
        return int(self.state.memory["micro_batch_tokens"])

    @property
    def may_have_misread_fp8(self) -> bool:
        return self.state.may_have_misread_fp8

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Returns what an export or an evaluation records of these weights."""
        return {WEIGHTS: weights_digest(self.checkpoint or self.folder.model)}

    @property
    def steps_per_epoch(self) -> int:
        """Returns the steps in an epoch. A run on a stream, or with no record of its rows, counts as one epoch."""
        trainer = self.recipe.trainer
        rows: int = sum(source["per_epoch"] for source in self.state.train_facts.get("sources", []))
        if not rows or self.recipe.data.streams:
            return self.state.steps
        return math.ceil(rows / trainer.batch_size) * trainer.updates_per_batch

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
        if recipe.adapter and recipe.trainer.generates:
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
    recipe = for_one_process(relocated(state.identity.recipe, folder.path), base_model)
    saved_run = partial(SavedRun, recipe=recipe, state=state, folder=folder, steps=state.steps)
    if folder.checkpoints.holds(path):
        files = _weight_files(path)
        try:
            return saved_run(name=str(path), step=read_progress(path).step, checkpoint=path, files=files)
        except DamagedError as error:
            raise InputError(f"{path} is not a whole checkpoint: {error}.\n  Give another.") from error
    files = _weight_files(folder.model)
    stored = saved_run(name=str(folder.path), step=_model_step(folder, state, warn), files=files)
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
        warn(f"The run has continued since it saved this model at step {step:,}. Its status is now {state.status}")
    return step


def _weight_files(folder: Path) -> list[tuple[str, int, int]]:
    """Returns the name, inode and time of writing of each file of weights in a folder."""
    with suppress(FileNotFoundError):
        return sorted((path.name, path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.safetensors"))
    return []
