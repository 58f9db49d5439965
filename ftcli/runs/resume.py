"""Where a command starts: afresh, from a checkpoint, or not at all because the run has finished."""

from dataclasses import dataclass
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
    """A run goes on with the commits and the defaults that it began with, even if those have moved on since."""
    home = RunFolder(request.resume_from.parent.parent) if request.resume_from else folder
    state = None if request.overwrite and not request.resume_from else home.state()
    if not state:
        return _with_defaults_of_checkpoint(recipe, request.resume_from) if request.resume_from else recipe
    earlier = state.identity.recipe
    if recipe.optimizer.learning_rate is None and earlier.learning_rate == recipe.adamw_learning_rate:
        # In the first release, that was Muon's default too.
        recipe = recipe.updated("optimizer", learning_rate=earlier.learning_rate)
    recipe = with_defaults_of(earlier, recipe)
    spec = recipe.base_model
    if earlier.base_model.name == spec.name and spec.revision in (None, state.branch):
        spec = spec.model_copy(update={"revision": earlier.base_model.revision})
    commits = {(key, source.path): source.revision for key, source in earlier.data.sources()}
    sources = {
        key: source.model_copy(update={"revision": source.revision or commits.get((key, source.path))})
        for key, source in recipe.data.sources()
    }
    before = {(key, one.name): one.revision for key, one in earlier.frozen_models().items()}
    recipe = recipe.with_revisions(
        {key: one.revision or before.get((key, one.name)) for key, one in recipe.frozen_models().items()}
    )
    return recipe.model_copy(update={"base_model": spec, "data": recipe.data.with_sources(sources)})


def _with_defaults_of_checkpoint(recipe: Recipe, checkpoint: Path) -> Recipe:
    """Pins the defaults by a checkpoint that has been taken out of its run's folder."""
    try:
        return with_defaults_of(Identity.from_json(read_progress(checkpoint).identity).recipe, recipe)
    except DamagedError:  # which `choose_start` reports
        return recipe


def choose_start(identity: Identity, folder: RunFolder, request: Request, observer: Observer) -> Start:
    """Compares this run with what the folder holds. It raises if that is another run."""
    state = None if request.overwrite else folder.state()
    earlier = state.identity if state else None
    finished = bool(state and state.status == "finished" and folder.has_model() and not request.resume_from)
    if earlier:
        _require_same(identity, earlier, finished, f"output_dir: {folder.path} holds another run")
        if state and finished and (identity.steps == earlier.steps or state.last_step < earlier.steps):
            if fault := folder.model_manifest().fault(lambda name: name.endswith(".safetensors")):
                fix = f"Restore it; or delete {folder.model}, and the same command makes it again."
                raise InputError(f"{folder.model} is damaged: {fault}.\n  {fix}")
            return Start(earlier=earlier, finished=state)
    check_model_folder(folder)
    if request.resume_from:
        return _chosen(identity, request.resume_from, folder, request.overwrite)
    if earlier is None:
        return Start(replace=True)
    steps = folder.checkpoints.steps()
    for path in map(folder.checkpoints.path, steps):
        try:
            return Start(earlier=earlier, checkpoint=path, progress=read_progress(path))
        except DamagedError as error:
            observer.warn(f"Skipping the damaged checkpoint {path}: {error}")
    if steps:
        fix = "Restore one from a copy, or start again with --overwrite."
        raise InputError(f"Every checkpoint in {folder.checkpoints.folder} is damaged.\n  {fix}")
    observer.note("This run has no checkpoint, so it starts from the first step")
    return Start(earlier=earlier)


def _chosen(identity: Identity, path: Path, folder: RunFolder, overwrite: bool) -> Start:
    try:
        progress = read_progress(path)
    except DamagedError as error:
        known = listing([str(folder.checkpoints.path(step)) for step in folder.checkpoints.steps()], 4)
        fix = f"This run has {known}." if known else "Give a folder such as RUN/checkpoints/step-100."
        raise InputError(f"--resume-from: {path} is not a whole checkpoint: {error}.\n  {fix}") from error
    earlier = Identity.from_json(progress.identity)
    _require_same(identity, earlier, False, f"--resume-from: {path} is from another run", "Undo the change.")
    own = path.resolve().parent == folder.checkpoints.folder.resolve()
    if overwrite and not own and folder.reserves(path):
        raise InputError(f"--overwrite would delete {path}.\n  Leave the flag out, or move the checkpoint.")
    return Start(replace=overwrite and not own, earlier=earlier, checkpoint=path, progress=progress)


def _require_same(identity: Identity, earlier: Identity, finished: bool, cause: str, fix: str = "") -> None:
    if changes := changes_between(earlier, identity, finished):
        fix = fix or "Undo the change to resume it, choose another output_dir, or pass --overwrite."
        raise InputError(f"{cause}: {'; '.join(changes[:6])}.\n  {fix}")
