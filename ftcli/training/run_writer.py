"""Writes what a run keeps: its metrics, its checkpoints and its model.

Every rank makes the same calls. Only the first rank writes, apart from the shards of a checkpoint.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ftcli.data.dataset import Dataset
from ftcli.engines.base import Engine
from ftcli.errors import SharedError
from ftcli.observer import Observer
from ftcli.runs.checkpoints import DamagedError, Progress, read_progress
from ftcli.runs.folder import REFERENCE, RunFolder
from ftcli.runs.history import History
from ftcli.runs.state import RunState, Start, Status
from ftcli.training.checkpointer import Checkpointer
from ftcli.training.reference import ReferenceCache
from ftcli.training.step import LossScale
from ftcli.training.suspect_rows import SuspectRows


class MetricsSink(Protocol):
    """Something besides metrics.jsonl that gets a run's metrics, as the trackers do."""

    def begin(self, history: list[dict[str, Any]]) -> None:
        """Starts, with the lines that were logged before the run was resumed."""

    def log(self, line: dict[str, Any]) -> None: ...


@dataclass
class RunWriter:
    """Writes a run's metrics, checkpoints and model, and restores a checkpoint."""

    recipe_yaml: str
    state: RunState  # for run.json
    folder: RunFolder
    engine: Engine
    loss_scale: LossScale
    checkpointer: Checkpointer
    write_model: Callable[[RunState, History, int], None]  # writes model/ for a step; every rank calls it
    history: History
    observer: Observer
    trackers: MetricsSink | None
    samples: list[dict[str, Any]]  # to go with the next line of metrics
    dataset: Dataset
    suspects: SuspectRows
    saved_step: int = 0

    def begin(self, start: Start) -> int:
        """Brings the engine and the folder to the starting point, and returns its step."""
        if start.checkpoint and start.progress:
            self.checkpointer.restore(start.checkpoint, start.progress.step)
            self.engine.ranks.gather(None)  # the first rank may delete the checkpoint, once all have read it
            self.loss_scale.value, self.loss_scale.calm_steps = start.progress.loss_scale
            self.history.lines = list(start.progress.history)
            self.suspects.load_state_dict(start.progress.suspect_rows)
            self.saved_step = start.progress.step
        self.open_folder(start)
        if self.trackers:
            self.trackers.begin(self.history.lines)
        return self.saved_step

    def open_folder(self, start: Start) -> None:
        """Writes the run's first files, copies in another folder's checkpoint, and deletes any later checkpoints."""
        self._write(lambda: self._open_folder(start))

    def _open_folder(self, start: Start) -> None:
        checkpoints = self.folder.checkpoints
        before = self.folder.state()
        self._note_stream(self.saved_step)
        if before and before.model_step and not start.replace:  # that model stays in use until there is a new one
            self.state = self.state.updated(model_step=before.model_step)
        if before:
            places = {*before.earlier_folders, before.recipe["output_dir"]} - {self.state.recipe["output_dir"]}
            self.state = self.state.updated(earlier_folders=sorted(places))
        self.folder.begin(self.recipe_yaml, self.state, self.history.lines, start.replace)
        if start.checkpoint and self.saved_step and not checkpoints.holds(start.checkpoint):
            best = self.history.best_step()
            best_checkpoint = start.checkpoint.with_name(f"step-{best}")
            if best and best != self.saved_step and best_checkpoint.is_dir():
                checkpoints.adopt(best_checkpoint, best)
            checkpoints.adopt(start.checkpoint, self.saved_step)  # last, since a resume from it does not copy again
        checkpoints.keep_only(step for step in checkpoints.steps() if step <= self.saved_step)
        if start.checkpoint:
            self.folder.remove_race()

    def for_contender(self, rate: float) -> "RunWriter":
        """Returns the writer of a contender in a race of rates. Trackers hear only of the winner, once it has won."""
        folder = self.folder.contender(rate)
        self._write(lambda: folder.path.mkdir(parents=True, exist_ok=True))
        return replace(
            self,
            state=self.state.updated(rate_race=None),
            folder=folder,
            checkpointer=Checkpointer(self.engine, folder),
            history=History(self.history.options.model_copy(update={"keep_checkpoints": 1}), []),
            trackers=None,
        )

    def keep_contenders(self, rates: Iterable[float]) -> None:
        """Deletes the folders of all other contenders."""
        self._write(lambda: self.folder.keep_contenders(rates))

    def update_state(self, **changes: Any) -> None:
        """Sets these fields of run.json."""
        self.state = self.state.updated(**changes)
        self._write(lambda: self.folder.save_state(self.state))

    def log(self, line: dict[str, Any]) -> None:
        """Records a line of metrics with its samples. Raises if a checkpoint has failed in the background."""
        self.history.lines.append(line)
        self._write(lambda: self.folder.log(line, self.samples))
        self.samples.clear()
        if self.trackers:
            self.trackers.log(line)
        self.checkpointer.check()

    def save_reference(self, reference: ReferenceCache) -> None:
        self._write(lambda: self.folder.put(REFERENCE, reference.to_bytes()))

    def save_checkpoint(self, step: int, by_first_rank: bool = False) -> None:
        """Saves a checkpoint of `step`, unless there is one, and then deletes the checkpoints that are no longer kept.

        If every rank writes its shards, that goes on in the background. `by_first_rank` rules that out.
        """
        if step <= self.saved_step:
            return
        self.checkpointer.finish()
        data_state = self.dataset.state_dict(step)
        if data_state:  # using a checkpoint needs the stream's facts in run.json, even if the run is killed
            self.state = self.state.having_streamed(data_state)
            self._write(lambda: self.folder.save_state(self.state))
        checkpoints = self.folder.checkpoints
        keep = self.history.options.keep_checkpoints
        best = self.history.best_step()

        def remove_older() -> None:
            self._write(lambda: checkpoints.keep_only([*checkpoints.steps()[:keep], best]))

        self.checkpointer.save(self._progress(step), remove_older, by_first_rank)
        self.saved_step = step

    def save_checkpoint_zero(self) -> None:
        """Saves the weights from before the first step, to which a race of rates goes back for each contender."""
        self.checkpointer.save(self._progress(0), lambda: None, by_first_rank=False)
        self.checkpointer.finish()

    def _progress(self, step: int) -> Progress:
        return Progress(
            step=step,
            loss_scale=(self.loss_scale.value, self.loss_scale.calm_steps),
            history=self.history.lines,
            identity=self.state.identity.to_json(),
            stream=self.dataset.state_dict(step),
            suspect_rows=self.suspects.state_dict(),
            learning_rate=self.state.learning_rate,
        )

    def _note_stream(self, step: int) -> None:
        self.state = self.state.having_streamed(self.dataset.state_dict(step))

    def save_model(self, last_step: int, measure_drift: Callable[[], float | None]) -> int:
        """Writes model/ from the best step if there is one, and else from the last. Returns the step that it saved."""
        self.checkpointer.finish()
        step = self.history.best_step() or last_step
        if step != last_step:
            if self.engine.ranks.from_first(lambda: self._is_intact(step)):
                self.checkpointer.restore(self.folder.checkpoints.path(step), step)
            else:
                step = last_step
        with self.rescuing(step, lambda error: True):
            drift = measure_drift()
            if drift is not None and math.isfinite(drift):
                self.state = self.state.updated(drift=drift)
            self.state = self.state.updated(suspect_rows=self.suspects.listed())
            self.write_model(self.state, self.history, step)
        return step

    @contextmanager
    def rescuing(self, step: int, after: Callable[[Exception], bool]) -> Iterator[None]:
        """Saves a checkpoint of `step` if the enclosed work fails, and then lets the error go on.

        `after` returns whether an error has left the weights unharmed. Nothing is saved after any other.
        """
        try:
            yield
        except Exception as error:
            is_shared = isinstance(error, SharedError)
            # Gathering a sharded model needs every rank, and the others come here only if they have failed too.
            can_gather = is_shared or self.engine.ranks.size == 1 or not self.engine.lockstep
            # Samples are not saved, so a run cannot resume between two updates on the same samples.
            is_between_batches = step % self.history.options.updates_per_batch == 0
            if can_gather and after(error) and is_between_batches:
                with suppress(Exception):  # the first failure is the one to report
                    self.save_checkpoint(step, by_first_rank=True)
                    if step:
                        self.observer.note(f"Step {step:,} is saved, so the run can go on from there")
            if is_shared:
                self.engine.ranks.gather(None)  # a rank that left now would have the first killed as it writes
            raise

    def end(self, status: Status, last_step: int, **facts: int | list[str]) -> RunState:
        """Records in run.json how the run ended, and returns its contents. `facts` are further fields to set."""
        self.checkpointer.finish()
        if last_step:  # a run that is stopped in a race of rates is at step 0, and its contender has read further
            self._note_stream(last_step)
        state = self.state.updated(status=status, last_step=last_step, **facts)
        self._write(lambda: self.folder.save_state(state))
        self.engine.ranks.gather(None)  # no rank leaves, and so has the rest killed, while the first still writes
        return state

    def fail(self) -> None:
        """Records that the run failed, without waiting long for any other rank."""
        self.checkpointer.finish_if_possible()
        if self.engine.ranks.first:
            with suppress(OSError):  # the disk may be what failed
                self.folder.save_state(self.state.updated(status="failed"))

    def _is_intact(self, step: int) -> bool:
        try:
            read_progress(self.folder.checkpoints.path(step))
        except DamagedError as error:
            self.observer.warn(f"The best checkpoint, step {step}, is damaged ({error}); saving the last step instead")
            return False
        return True

    def _write(self, action: Callable[[], None]) -> None:
        """Calls `action` on the first rank only, and explains any failure to write."""
        if self.engine.ranks.first:
            with self.folder.writing():
                action()
