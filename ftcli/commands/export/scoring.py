"""Scores a quantised or merged export beside its run, on the run's evaluation rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ftcli.commands.any_model import open_source
from ftcli.commands.evaluate.eval_set import build_eval_sets
from ftcli.commands.evaluate.evaluation import compare
from ftcli.commands.evaluate.servers import options_for_servers
from ftcli.commands.model_source import ModelSource, alone, open_model
from ftcli.commands.saved_run import SavedRun
from ftcli.commands.served import ServedModel
from ftcli.disk.journal import Journal
from ftcli.errors import FtcliError, RunError, first_line, is_out_of_memory
from ftcli.memory.device import device_capacity
from ftcli.memory.estimate import frozen_bytes
from ftcli.memory.parameter_count import count_frozen
from ftcli.model.precision import DTYPES
from ftcli.observer import Observer
from ftcli.recipe.flags import evaluation_of
from ftcli.recipe.rewards import Judge
from ftcli.results import Evaluation, ExportScores
from ftcli.serving.endpoint import Endpoint, ServerFlags


@dataclass(frozen=True)
class ExportScorer:
    """Compares an export with each of the runs that it was made from."""

    runs: list[SavedRun]
    rows: int  # of each run, at most
    work: Path
    observer: Observer

    def scores(self, export: Path | str) -> Iterator[ExportScores]:
        """Yields each run's metrics with those of the export, which is a folder or the URL of its server.

        An export is of use without them, so a run that cannot be scored gets a warning and no error.
        """
        for run in self.runs:
            try:
                summary = self._compared(run, export)
            except (FtcliError, RuntimeError, MemoryError) as error:
                if not (isinstance(error, FtcliError) or is_out_of_memory(error)):
                    raise
                self.observer.warn(f"The export was not scored beside {run.name}: {first_line(error)}")
                continue
            metrics = summary["metrics"].items()
            yield {
                "run": run.name,
                "rows": summary["rows"],
                "metrics": {
                    name: {"run": sides["tuned"], "export": sides["base"], "lead": sides["change"]}
                    for name, sides in metrics
                },
            }

    def _compared(self, run: SavedRun, export: Path | str) -> Evaluation:
        _require_affordable(run)
        self.observer.note(f"Scoring {run.name} and the export. --score-rows 0 skips that")
        options = evaluation_of(run.recipe, (), None, None, None, None)
        options = options.model_copy(update={"metrics": [each for each in options.metrics if each.type != "judge"]})
        sources: list[ModelSource] = [run]
        journal = Journal(self.work / "answers")
        endpoints = []
        if isinstance(export, Path):
            sources.append(open_source(export.absolute(), None, self.observer, like=run))
        else:
            options = options_for_servers(options)
            endpoints.append(Endpoint(export, ServerFlags(concurrency=1), journal, self.observer.warn))
        sets = build_eval_sets(list(map(open_model, sources)), None, options, self.rows, self.observer)
        servers = [ServedModel(endpoint, "auto", sets[0].model, sets[0].models.merger) for endpoint in endpoints]
        return compare(sets, servers, options, {}, journal, self.observer)[0]


def _require_affordable(run: SavedRun) -> None:
    """Raises if scoring would call a judge, which may cost money, or would need more memory than there is."""
    if any(isinstance(reward, Judge) for reward in run.recipe.trainer.reward_specs):
        raise RunError(f"{run.name} has a judge for a reward. Compare the two with `ftcli evaluate`.")
    model = open_model(run)
    size = DTYPES[model.recipe.trainer.precision].itemsize
    needed = frozen_bytes(count_frozen(model.base), model.base.spec, size, model.keeps_packed)
    if needed > 0.8 * device_capacity(alone(model.recipe).device):
        raise RunError(f"{run.name} takes {needed / 1e9:,.0f} GB, which is too much for this device.")
