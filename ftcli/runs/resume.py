"""Chooses where `train` starts: afresh, from a checkpoint, or not at all because the run has finished."""

from dataclasses import dataclass, replace
from pathlib import Path

from ftcli.errors import InputError, listing
from ftcli.observer import Observer
from ftcli.recipe.pinning import with_defaults_of
from ftcli.recipe.schema import Recipe
from ftcli.runs.checkpoints import DamagedError, read_progress
from ftcli.runs.folder import RunFolder
from ftcli.runs.guards import check_model_folder
from ftcli.runs.identity import changes_between
from ftcli.runs.state import Identity, Start


@dataclass(frozen=True)
class Request:
    """The flags of `train` that say where to start."""

    overwrite: bool = False
    resume_from: Path | None = None


def with_pinned_defaults(recipe: Recipe, folder: RunFolder, request: Request) -> Recipe:
    """Returns the recipe with the Hub commits and the defaults of the run that it resumes, which may have moved since.

    The recipe of a new run is returned as it is.
    """
    if request.resume_from:
        state = RunFolder(request.resume_from.parent.parent).state()
        if not state:
            return _with_defaults_of_checkpoint(recipe, request.resume_from)
    else:
        state = None if request.overwrite else folder.state()
        if not state:
            return recipe
    earlier = state.identity
    return _with_commits_of(earlier.recipe, state.branch, _with_choices_of(earlier, recipe))


def _with_choices_of(identity: Identity, recipe: Recipe) -> Recipe:
    """Pins the defaults that may have changed, and what the earlier run chose by the memory that it found."""
    earlier = identity.recipe
    if recipe.optimizer.learning_rate is None:
        recipe = recipe.updated("optimizer", learning_rate=identity.default_rate)
    if recipe.optimizer.compact == "auto":
        recipe = recipe.updated("optimizer", compact=earlier.optimizer.compact)
    return with_defaults_of(earlier, recipe)


def _with_commits_of(earlier: Recipe, branch: str | None, recipe: Recipe) -> Recipe:
    """Pins each model and data source that names no revision to its commit in `earlier`.

    The base model is also pinned if it names `branch`, the revision that the earlier run was given.
    """
    base_model = recipe.base_model
    if earlier.base_model.name == base_model.name and base_model.revision in (None, branch):
        base_model = base_model.model_copy(update={"revision": earlier.base_model.revision})
    data_commits = {(key, source.path): source.revision for key, source in earlier.data.sources()}
    sources = {
        key: source.model_copy(update={"revision": source.revision or data_commits.get((key, source.path))})
        for key, source in recipe.data.sources()
    }
    model_commits = {(key, model.name): model.revision for key, model in earlier.frozen_models().items()}
    recipe = recipe.with_revisions(
        {key: model.revision or model_commits.get((key, model.name)) for key, model in recipe.frozen_models().items()}
    )
    return recipe.model_copy(update={"base_model": base_model, "data": recipe.data.with_sources(sources)})


def _with_defaults_of_checkpoint(recipe: Recipe, checkpoint: Path) -> Recipe:
    """Pins the defaults by a checkpoint that has been taken out of its run's folder."""
    try:
        return _with_choices_of(Identity.from_json(read_progress(checkpoint).identity), recipe)
    except DamagedError:  # which `choose_start` reports
        return recipe


def choose_start(identity: Identity, folder: RunFolder, request: Request, observer: Observer) -> Start:
    """Returns where this run starts, given what the folder holds. Raises if the folder holds another run."""
    state = None if request.overwrite else folder.state()
    earlier = state.identity if state else None
    finished = bool(state and state.status == "finished" and folder.has_model() and not request.resume_from)
    if earlier:
        _require_same(identity, earlier, finished, f"output_dir: {folder.path} holds another run")
        # A finished run goes on only if it has been made longer, and had not stopped early.
        if state and finished and (identity.steps == earlier.steps or state.last_step < earlier.steps):
            fault = folder.model_manifest().fault(lambda name: name.endswith(".safetensors"))
            if fault:
                fix = f"Restore it; or delete {folder.model}, and the same command makes it again."
                raise InputError(f"{folder.model} is damaged: {fault}.\n  {fix}")
            return Start(earlier=earlier, finished=state)
    check_model_folder(folder)
    if request.resume_from:
        return _start_from_named_checkpoint(identity, request.resume_from, folder, request.overwrite)
    if earlier is None:
        return Start(replace=True)
    return _start_from_latest_checkpoint(earlier, folder, observer)


def latest_checkpoint(folder: RunFolder, observer: Observer) -> Start | None:
    """Returns the start from the folder's latest whole checkpoint, or None. It warns of each damaged checkpoint."""
    for path in map(folder.checkpoints.path, folder.checkpoints.steps()):
        try:
            return Start(checkpoint=path, progress=read_progress(path))
        except DamagedError as error:
            observer.warn(f"Skipping the damaged checkpoint {path}: {error}")
    return None


def _start_from_latest_checkpoint(earlier: Identity, folder: RunFolder, observer: Observer) -> Start:
    latest = latest_checkpoint(folder, observer)
    if latest:
        return replace(latest, earlier=earlier)
    if folder.checkpoints.steps():
        fix = "Restore one from a copy, or start again with --overwrite."
        raise InputError(f"Every checkpoint in {folder.checkpoints.folder} is damaged.\n  {fix}")
    if earlier.recipe.optimizer.learning_rate != "auto":  # a race's contenders have their own checkpoints
        observer.note("This run has no checkpoint, so it starts from the first step")
    return Start(earlier=earlier)


def _start_from_named_checkpoint(identity: Identity, path: Path, folder: RunFolder, overwrite: bool) -> Start:
    try:
        progress = read_progress(path)
    except DamagedError as error:
        known = listing([str(folder.checkpoints.path(step)) for step in folder.checkpoints.steps()], 4)
        fix = f"This run has {known}." if known else "Give a folder such as RUN/checkpoints/step-100."
        raise InputError(f"--resume-from: {path} is not a whole checkpoint: {error}.\n  {fix}") from error
    earlier = Identity.from_json(progress.identity)
    _require_same(identity, earlier, False, f"--resume-from: {path} is from another run", "Undo the change.")
    is_in_this_run = folder.checkpoints.holds(path)
    if overwrite and not is_in_this_run and folder.reserves(path):
        raise InputError(f"--overwrite would delete {path}.\n  Leave the flag out, or move the checkpoint.")
    return Start(replace=overwrite and not is_in_this_run, earlier=earlier, checkpoint=path, progress=progress)


def _require_same(identity: Identity, earlier: Identity, finished: bool, cause: str, fix: str = "") -> None:
    changes = changes_between(earlier, identity, finished)
    if changes:
        fix = fix or "Undo the change to resume it, choose another output_dir, or pass --overwrite."
        raise InputError(f"{cause}: {'; '.join(changes[:6])}.\n  {fix}")
