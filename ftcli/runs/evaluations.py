"""Chooses which of a run's scores stand for its model, on a model card or in a report."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.disk import migrate
from ftcli.disk.fingerprint import WEIGHTS, changed_files, weights_digest
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import manifest_of
from ftcli.recipe.evaluation import FAMILY_OF
from ftcli.recipe.rewards import reward_names
from ftcli.recipe.schema import Recipe
from ftcli.runs.folder import RunFolder
from ftcli.runs.history import History
from ftcli.runs.state import RunState

UNCHECKED = "Whether these rows were trained on could not be checked."


class SavedEvaluation(NamedTuple):
    """A result of `ftcli evaluate`, in a run's folder."""

    folder: Path
    summary: dict[str, Any]
    weights: str | None  # the digest of the model that it measured; None if that was not recorded
    flaw: str | None  # why it does not show how the run's model does on new rows

    @property
    def is_unchecked(self) -> bool:
        """Returns True if it is not known whether the evaluated rows were trained on."""
        return self.summary.get("trained_rows") is None


def saved_evaluations(run: RunFolder) -> list[SavedEvaluation]:
    """Returns the run's evaluations: those known to be sound, then the unchecked, then the flawed; the latest first."""
    found = []
    for number in reversed(run.evaluation_numbers()):
        folder = run.evaluations / str(number)
        with suppress(OSError, ValueError):
            summary = json.loads((folder / "summary.json").read_bytes())
            made_from = manifest_of(folder, Kind.EVALUATION).made_from
            found.append(SavedEvaluation(folder, summary, made_from.get(WEIGHTS), _flaw(run, summary, made_from)))
    return sorted(found, key=_doubtfulness)


def _doubtfulness(saved: SavedEvaluation) -> int:
    if saved.flaw:
        return 2
    return 1 if saved.is_unchecked else 0


def _flaw(run: RunFolder, summary: dict[str, Any], made_from: dict[str, str]) -> str | None:
    """Returns why an evaluation does not show how the run's model does on new rows, or None if it does."""
    flaw = migrate.evaluation_flaw(made_from)
    if flaw:
        return flaw
    if summary["trained_rows"]:
        return "These rows were trained on, so the scores do not show how the model does on new rows."
    changed = changed_files(made_from, run.path)
    if changed:
        return f"{changed[0].name} has changed since."
    checkpoint = run.checkpoints.path(summary["step"])
    if made_from[WEIGHTS] not in map(weights_digest, (run.model, checkpoint)):
        return "The run no longer has the weights that were measured."
    return None


def public_metrics(recipe: Recipe) -> set[str]:
    """Returns the metrics that a model card may show. Others, such as field/NAME, are named after what rows hold."""
    rewards = [f"reward/{name}" for name in reward_names(recipe.trainer.reward_specs)]
    of_rollouts = ["stopped", "turns", "tool_calls", "tool_failures", "failed_rollouts", "general_loss"]
    return {*recipe.trainer.own_metrics, *FAMILY_OF, *recipe.evaluation.names(), *rewards, *of_rollouts}


def training_table(state: RunState, history: History, step: int) -> list[str]:
    """Returns the lines of a Markdown table of training's evaluations, at the start and at `step`.

    There are none unless both were made, on rows that were kept out of training.
    """
    evaluations = history.evaluations
    if not {0, step} <= evaluations.keys() or not state.has_clean_evaluation:
        return []
    before = evaluations[0]
    after = evaluations[step]
    shown = public_metrics(state.identity.recipe) & after.keys()
    rows = [f"| {name} | {before[name]:.4g} | {after[name]:.4g} |" for name in before if name in shown]
    return ["| Metric | Before | After |", "|---|---|---|", *rows]
