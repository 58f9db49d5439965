"""Runs a sweep from its start, or from where it stopped, to its ranking."""

import json
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import yaml

from ftcli.build.data import prepare
from ftcli.commands.report.page import write_page
from ftcli.commands.sweep.folder import BEST, SweepFolder, SweepState
from ftcli.commands.sweep.ranking import rank, ranking_fingerprint, require_rows_to_rank_on
from ftcli.commands.sweep.space import Settings, Space, space_of
from ftcli.commands.sweep.trials import Slot, TrialRunner, slots_for
from ftcli.commands.train import changes_to
from ftcli.data.checks import checked_recipe
from ftcli.disk import migrate
from ftcli.errors import InputError, RunError, did_you_mean
from ftcli.observer import Observer
from ftcli.recipe.data import Task
from ftcli.recipe.evaluation import FAMILY_OF, LOWER_IS_BETTER
from ftcli.recipe.load import load_recipe
from ftcli.recipe.marks import settings_of
from ftcli.recipe.pinning import with_defaults_in
from ftcli.recipe.privacy import without_credentials
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import CLASS_METRICS, Classify
from ftcli.results import Sweep, TrialResult
from ftcli.runs.folder import RunFolder, open_run
from ftcli.training.stopping import StopRequest

if TYPE_CHECKING:
    from ftcli.commands.sweep.search import Search

_EVALUATIONS = 4  # in each of Optuna's trials, unless the recipe says when to evaluate
_POLL_EVERY = 0.5  # seconds


@dataclass(frozen=True)
class Request:
    """This holds the flags of `ftcli sweep`."""

    trials: int | None = None
    metric: str | None = None
    output: Path | None = None
    parallel: int | None = None


def sweep(path: Path, words: Sequence[str], request: Request, stop: StopRequest, observer: Observer) -> Sweep:
    """Trains the recipe at `path` with each of the settings that `words` give, and ranks the runs.

    It resumes the sweep that is in the output folder. Every value is checked against the recipe before any trial
    starts.
    """
    if any(count is not None and count < 1 for count in (request.trials, request.parallel)):
        raise InputError("--trials or --parallel is below 1.\n  Write 1 or more.")
    if request.trials and find_spec("optuna") is None:
        raise InputError("--trials needs Optuna.\n  Install ftcli with its sweep extra, as in pip install '.[sweep]'.")
    space = space_of(words, bool(request.trials))
    checked = space.covering() if request.trials else space.grid()
    first = load_recipe(path, space.overrides(checked[0]))
    folder = SweepFolder(request.output or default_folder(first))
    space = replace(space, pinned=tuple(_defaults_of_earlier_trials(first, folder)))
    recipes = [checked_recipe(path, space.overrides(settings), machine=True) for settings in checked]
    recipe = recipes[0]
    metric = _metric(recipe, request.metric, observer)
    if not folder.state.exists():
        require_rows_to_rank_on(recipes, observer)
    with folder.claimed():
        varied = {key: list(values) for key, values in space.shown.items()}
        searched_by = metric if request.trials else None
        state = folder.resumed(SweepState(varied=varied, searched_by=searched_by, has_constant_default_rates=False))
        sweeper = _Sweeper(path, space, metric, request.trials, folder, state, stop, observer)
        sweeper.run_trials(slots_for(recipe, request.parallel))
        if stop.number:
            return {"status": "stopped", "folder": str(folder.path), "metric": metric, "trials": sweeper.trials}
        return sweeper.conclude()


def _defaults_of_earlier_trials(recipe: Recipe, folder: SweepFolder) -> list[str]:
    """Returns the overrides with which new trials read the data as the sweep's earlier trials did."""
    pairs = zip(settings_of(recipe), settings_of(with_defaults_in(folder.path, recipe)), strict=True)
    return [f"{'.'.join(pinned.key)}={pinned.value}" for usual, pinned in pairs if usual.value != pinned.value]


def default_folder(recipe: Recipe) -> Path:
    """Returns the sweep's folder if --output is not given, which is beside where the recipe's run would go."""
    return Path(f"{recipe.output_dir}-sweep")


def _metric(recipe: Recipe, named: str | None, observer: Observer) -> str:
    """Returns the metric to rank by, and raises if the runs will not have it.

    Unless it is `named`, it is keep_best's, or else a metric that does not depend on the trainer's settings.
    """
    if recipe.data.eval is None:
        raise InputError("A sweep compares its trials on data.eval.\n  Set it, as in data.eval=0.1.")
    trainer = recipe.trainer
    has_preferences = trainer.task in (Task.PAIRS, Task.SCORED_PAIRS, Task.LABELLED)
    default = "accuracy" if has_preferences else trainer.own_metrics[0]
    known = recipe.metric_names()
    if isinstance(trainer, Classify):  # its rows say which metrics it has
        classes = prepare(recipe, observer)[0].classes
        assert classes is not None
        known = list(CLASS_METRICS[classes.problem])
        default = known[0]
    metric = named or trainer.keep_best or default
    if metric not in known:
        fix = did_you_mean(metric, known) or f"Write one of {', '.join(known)}."
        raise InputError(f"--metric: these runs have no {metric}.\n  {fix}")
    return metric


@dataclass
class _Sweeper:
    """This starts, watches and prunes a sweep's trials, and keeps sweep.json up to date."""

    path: Path  # of the recipe
    space: Space
    metric: str
    count: int | None  # of Optuna's trials; None for a grid
    folder: SweepFolder
    state: SweepState
    stop: StopRequest
    observer: Observer
    trials: list[TrialResult] = field(init=False)
    search: "Search | None" = None

    def __post_init__(self) -> None:
        stored = cast(list[TrialResult], self.state.trials)
        self.trials = [trial | {"run": str(self.folder.run(trial["number"]))} for trial in stored]  # it may have moved
        for trial in self.trials:
            trial["settings"] = {key: self.space.label(key, value) for key, value in trial["settings"].items()}
            is_gone = trial["status"] == "finished" and not _run_of(trial).has_model()
            if is_gone or trial.pop("error", ""):  # a failure's cause may have been mended
                trial["status"] = "waiting"
        if self.count:
            from ftcli.commands.sweep.search import Search

            self.search = Search(self.space, self.metric, self._curve, self._final)
        else:
            for settings in self.space.grid():
                if all(settings != trial["settings"] for trial in self.trials):
                    self._add(settings)
        self._require_same_runs()

    def _require_same_runs(self) -> None:
        """Raises if a finished trial's recipe or data has changed. `train` cannot, as it is not started again."""
        for trial in self._finished():
            recipe = checked_recipe(self.path, self._overrides(trial), machine=False)
            changes = changes_to(_run_of(trial), recipe, self.observer)
            if changes:
                cause = f"{self.folder.path} holds another sweep: {'; '.join(changes[:6])}."
                raise InputError(f"{cause}\n  Undo the change to resume it, or give another folder with --output.")

    def _finished(self) -> list[TrialResult]:
        return [trial for trial in self.trials if trial["status"] == "finished"]

    def _add(self, settings: Settings) -> TrialResult:
        number = len(self.trials) + 1
        self.trials.append(
            {"number": number, "settings": settings, "status": "waiting", "run": str(self.folder.run(number))}
        )
        return self.trials[-1]

    def run_trials(self, slots: list[Slot]) -> None:
        """Runs trials, one in each slot, until none is left or a signal comes. KeyboardInterrupt counts as one."""
        runners = list(map(TrialRunner, slots))
        running: dict[int, TrialRunner] = {}
        self.stop.patient = True
        try:
            while self._advance(running, runners):
                time.sleep(_POLL_EVERY)
        except KeyboardInterrupt:
            self.stop.number = signal.SIGINT
        finally:
            for runner in running.values():
                runner.stop()
            for runner in running.values():
                runner.result()
            for runner in runners:
                runner.end_process()
            self.stop.patient = False

    def _advance(self, running: dict[int, TrialRunner], runners: list[TrialRunner]) -> bool:
        """Looks at the running trials and starts others. Returns whether to go on."""
        for number, runner in list(running.items()):
            trial = self.trials[number - 1]
            has_ended = runner.has_ended()
            is_poor = self._is_poor(trial)
            if has_ended:
                self._end(trial, running.pop(number).result(), is_poor)
                state = _run_of(trial).state()
                if state and state.engine != "ddp":  # sharded engines keep global state, and the memory that it holds
                    runner.end_process()
            elif is_poor:
                runner.stop()
        for runner in runners:
            if runner in running.values() or self.stop.number:
                continue
            waiting = self._next(running, runner.settings)
            if waiting is None:
                runner.end_process()
                continue
            self.folder.save(self.state, self.trials)
            self.observer.note(f"Trial {waiting['number']}: {_shown(waiting['settings'])}")
            runner.start(waiting["settings"], self.path, self._overrides(waiting), self.folder.log(waiting["number"]))
            running[waiting["number"]] = runner
        return bool(running) and not self.stop.number

    def _next(self, running: dict[int, TrialRunner], loaded: Settings) -> TrialResult | None:
        """Returns a trial that is waiting, or else a new trial from Optuna, or None if all have started.

        Of the waiting trials, it takes the first that can use most of what a trial with the `loaded` settings has left.
        """
        waiting = [trial for trial in self.trials if trial["status"] == "waiting" and trial["number"] not in running]
        if waiting:
            return min(waiting, key=lambda trial: _rebuilding(loaded, trial["settings"]))
        if self.search and len(self.trials) < (self.count or 0):
            return self._add(self.search.suggest(self.trials))
        return None

    def _settings(self, trial: TrialResult) -> list[str]:
        """Returns the overrides that give a trial its settings, and the default rate with which the sweep began."""
        overrides = self.space.overrides(trial["settings"])
        if self.state.has_constant_default_rates:
            with suppress(InputError):  # the trial will fail, and say why
                recipe = load_recipe(self.path, overrides)
                if recipe.optimizer.learning_rate is None:
                    overrides.append(f"optimizer.learning_rate={migrate.default_rate(recipe.model_dump())}")
        return overrides

    def _overrides(self, trial: TrialResult) -> list[str]:
        """Returns a trial's overrides, with what Optuna needs of a run: its metric, at several evaluations."""
        overrides = [*self._settings(trial), f"output_dir={trial['run']}"]
        try:
            recipe = load_recipe(self.path, overrides)
        except InputError:  # the trial will fail, and say why
            return overrides
        trainer = recipe.trainer
        if recipe.engine.processes == "auto":
            overrides.append("engine.processes=1")
        if self.search and not trainer.eval_every:
            if trainer.max_steps:
                batches = max(1, trainer.max_steps // trainer.updates_per_batch // _EVALUATIONS)
                overrides.append(f"trainer.eval_every={batches * trainer.updates_per_batch}")
            else:
                overrides.append(f"trainer.eval_every={trainer.epochs / _EVALUATIONS:f} epochs")
        if self.search and self.metric in FAMILY_OF:
            metrics = recipe.evaluation.having(self.metric).model_dump(mode="json")["metrics"]
            overrides.append(f"evaluation.metrics={json.dumps(metrics)}")
        return overrides

    def _is_poor(self, trial: TrialResult) -> bool:
        """Returns whether Optuna would prune the trial, by its evaluations before its last step."""
        if not self.search:
            return False
        state = _run_of(trial).state()
        if not state:
            return False
        before_the_end = sum(0 < step < state.steps for step in self._evaluations(trial))
        return self.search.should_prune(trial, self.trials, before_the_end)

    def _end(self, trial: TrialResult, result: dict[str, Any], is_poor: bool) -> None:
        """Records how a trial has ended."""
        if is_poor:
            trial["status"] = "pruned"
            self.observer.note(f"Trial {trial['number']} is pruned")
        elif result.get("status") == "finished":
            trial["status"] = "finished"
            self.observer.note(f"Trial {trial['number']} has finished")
        else:
            trial["status"] = "failed"
            trial["error"] = " ".join(result.get("error", "It was stopped from outside.").split())
            self.observer.warn(f"Trial {trial['number']} failed: {trial['error']}")
        self.folder.save(self.state, self.trials)

    def _evaluations(self, trial: TrialResult) -> dict[int, float]:
        """Returns the metric at each of the trial's evaluations so far, by step."""
        lines = _run_of(trial).metrics()
        return {line["step"]: line[self.metric] for line in lines if line["split"] == "eval" and self.metric in line}

    def _curve(self, trial: TrialResult) -> list[float]:
        return [value for step, value in self._evaluations(trial).items() if step]

    def _final(self, trial: TrialResult) -> float:
        _, state = open_run(Path(trial["run"]))
        return self._evaluations(trial)[state.model_step or state.last_step]

    def conclude(self) -> Sweep:
        """Ranks the finished trials, and writes the best one's recipe and the report."""
        finished = self._finished()
        if not finished:
            raise RunError(
                f"Every trial failed. The first: {self.trials[0].get('error')}\n  "
                "Correct that, and run the sweep again."
            )
        options = load_recipe(self.path, self.space.overrides(finished[0]["settings"])).evaluation
        fingerprint = ranking_fingerprint(finished, self.metric, options, self.folder.path)
        if self.state.ranked_from != fingerprint:
            self.observer.note(f"Ranking {len(finished)} trials by {self.metric}")
            rank(finished, self.metric, options, self.observer)
            self.state.ranked_by = self.metric
            self.state.ranked_from = fingerprint
            self.folder.save(self.state, self.trials)
        sign = 1 if self.metric in LOWER_IS_BETTER else -1
        finished.sort(key=lambda trial: sign * trial["value"]["value"])
        recipe = without_credentials(load_recipe(self.path, self._settings(finished[0])))
        written = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"output_dir"})
        text = yaml.safe_dump(written, sort_keys=False, allow_unicode=True, width=120)
        self.folder.write(BEST, f"# The best by {self.metric}: {_shown(finished[0]['settings'])}\n{text}")
        result: Sweep = {
            "status": "finished",
            "folder": str(self.folder.path),
            "metric": self.metric,
            "trials": finished + [trial for trial in self.trials if trial not in finished],
            "best_recipe": str(self.folder.best),
            "report": str(self.folder.report),
        }
        runs = [Path(trial["run"]) for trial in result["trials"] if _run_of(trial).state()]
        write_page(runs, self.folder.report, overwrite=False, sweep=result)
        return result


def _rebuilding(loaded: Settings, settings: Settings) -> int:
    """Returns what a trial must build after one of the `loaded` settings: 0 nothing, 1 its adapter, 2 everything."""
    sections = {key.partition(".")[0] for key, value in loaded.items() if settings[key] != value}
    if sections <= {"optimizer"}:
        return 0
    return 1 if sections <= {"optimizer", "adapter"} else 2


def _run_of(trial: TrialResult) -> RunFolder:
    return RunFolder(Path(trial["run"]))


def _shown(settings: Settings) -> str:
    return " ".join(" ".join(f"{key}={value}" for key, value in settings.items()).split())
