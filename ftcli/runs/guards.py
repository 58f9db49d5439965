"""Checks the output folder before `train` writes: it must have room, and no input or file of the user's may be lost."""

import os
from pathlib import Path

from ftcli.data.inputs import input_files
from ftcli.data.sources.local import is_run_file
from ftcli.disk.kinds import MODEL_FILE
from ftcli.disk.manifest import in_the_way
from ftcli.errors import InputError, RunError, listing
from ftcli.recipe.machine import nearest_existing
from ftcli.recipe.schema import Recipe
from ftcli.runs.folder import ENTRIES, FOLDERS, STATE, RunFolder

_OTHER = "Choose another folder."
_CHECKPOINT_BYTES = {"adafactor": 4, "adamw_8bit": 8, "sgd": 8}  # for a trained parameter, at most


def check_output_dir(folder: RunFolder, recipe: Recipe, overwrite: bool) -> None:
    """Raises unless the folder can be written, and a run there would destroy no input and no file of the user's."""
    existing = nearest_existing(folder.path)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: {existing} is not a folder that can be written.\n  Choose another.")
    for key, name in recipe.models().items():
        if os.path.isabs(name) and Path(name).resolve() == folder.path.resolve():
            raise InputError(f"output_dir: {folder.path} is also the {key}, which a run must not change.\n  {_OTHER}")
    _require_run_or_nothing(folder, overwrite)
    _require_inputs_outside(folder, recipe)


def _require_run_or_nothing(folder: RunFolder, overwrite: bool) -> None:
    taken = [name for name in ENTRIES if os.path.lexists(folder.path / name)]
    has_manifest = bool(folder.manifest().files)
    if folder.has_damaged_state() and not (overwrite and has_manifest):
        fix = "start again with --overwrite" if has_manifest else "choose another output_dir"
        raise InputError(f"{folder.path / STATE} is empty or damaged.\n  Restore it from a copy, or {fix}.")
    if taken and folder.state() is None and not (overwrite and has_manifest):
        cause = f"output_dir: {folder.path} is not a run, and holds {listing(taken)}."
        raise InputError(f"{cause}\n  Choose another folder, or move those away.")
    files = [name for name in FOLDERS if (folder.path / name).is_file()]
    if files:
        raise in_the_way(folder.path, files)


def _require_inputs_outside(folder: RunFolder, recipe: Recipe) -> None:
    sources = [Path(source.path) for source in recipe.all_sources()]
    named = [*map(Path, recipe.models().values()), Path(recipe.preprocessing.chat_template), *sources]
    found = [path for path in input_files(recipe) if folder.reserves(path) and is_run_file(path.resolve())]
    for path in [*named, *found]:
        if path.is_absolute() and folder.reserves(path):
            raise InputError(f"output_dir: training there would delete {path}.\n  {_OTHER}")
    for source in sources:
        if source.is_absolute() and folder.path.resolve().is_relative_to(source.resolve()):
            cause = f"output_dir: {folder.path} is inside {source}, so the run's files would be read as data."
            raise InputError(f"{cause}\n  {_OTHER}")


def check_model_folder(folder: RunFolder) -> None:
    """Raises if model/ holds a file of the user's that would be replaced, or be loaded with the new weights."""
    foreign = folder.model_manifest().foreign()
    taken = [name for name in foreign if name == "README.md" or MODEL_FILE.fullmatch(name)]
    if taken:
        raise in_the_way(folder.model, taken)


def check_space(folder: RunFolder, recipe: Recipe, free_bytes: int, model_bytes: int, trained_parameters: int) -> None:
    """Raises now if the final model cannot fit on the disk, and warns if the checkpoints may not."""
    options = recipe.trainer
    checkpoint_bytes = trained_parameters * _CHECKPOINT_BYTES.get(recipe.optimizer.type, 12)
    if recipe.optimizer.compact is True:
        checkpoint_bytes = trained_parameters * 4
    checkpoints = options.keep_checkpoints + 1  # an old checkpoint goes only once the new one is complete
    if options.keep_best:
        checkpoints += 1
    if recipe.optimizer.learning_rate == "auto":  # two finalists and the contender in training, and step 0
        checkpoints = max(checkpoints, 3 * (2 if options.keep_best else 1) + 1)
    wanted = model_bytes + checkpoint_bytes * checkpoints
    space = f"{folder.path} has {free_bytes / 1e9:.2f} GB free"
    if free_bytes < model_bytes:
        raise RunError(
            f"{space}, and the model needs {model_bytes / 1e9:.2f}.\n  Free some space, or change output_dir."
        )
    if free_bytes < wanted and not folder.checkpoints.steps():
        folder.warn(f"{space}, and the model and checkpoints may need {wanted / 1e9:.2f}")
