"""Writes what a run keeps: metrics, checkpoints and the model. Every rank calls in.

The first one writes, apart from the checkpoints in a folder that all of them reach.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.data.dataset import Dataset
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import manifest_of, writing_folder
from ftcli.engines.base import Engine
from ftcli.errors import RunError, SharedError, listing
from ftcli.model.export import SHARD_BYTES, Exporter
from ftcli.model.scratch import Scratch
from ftcli.observer import Observer
from ftcli.recipe.schema import Recipe
from ftcli.runs.card import model_card
from ftcli.runs.checkpoints import IN_PARTS, WHOLE, DamagedError, Progress, StoredState, fingerprint, read_progress
from ftcli.runs.evaluations import training_table
from ftcli.runs.folder import REFERENCE, RunFolder
from ftcli.runs.history import History
from ftcli.runs.resume import Start
from ftcli.runs.state import RunState, Status
from ftcli.runs.trackers import Trackers
from ftcli.training.background_saver import BackgroundSaver, all_reach
from ftcli.training.reference import ReferenceCache
from ftcli.training.step import LossScale

_CHECKPOINT_BYTES = {"adafactor": 4, "adamw_8bit": 8, "sgd": 8}  # for a trained parameter, at most
_SMALLEST_SHARD = 1 << 28


@dataclass
class RunWriter:
    """Writes a run's metrics, checkpoints and model, and restores a checkpoint."""

    recipe: Recipe  # for recipe.yaml
    state: RunState  # for run.json
    folder: RunFolder
    engine: Engine
    loss_scale: LossScale
    exporter: Exporter
    history: History
    observer: Observer
    trackers: Trackers
    samples: list[dict[str, Any]]  # to go with the next line of metrics
    dataset: Dataset
    saved_step: int = 0
    saver: BackgroundSaver | None = None  # if there are several ranks, and all reach the folder

    def begin(self, start: Start) -> int:
        """Brings the engine and the folder to the starting point, and returns its step."""
        if start.checkpoint and start.progress:
            self._restore(start.checkpoint, start.progress.step)
            self.loss_scale.value, self.loss_scale.calm_steps = start.progress.loss_scale
            self.history.lines = list(start.progress.history)
            self.saved_step = start.progress.step
            self.observer.note(f"Resuming after step {self.saved_step:,}, from {start.checkpoint}")
        self._write(lambda: self._open_folder(start))
        if self.engine.ranks.size > 1 and all_reach(self.folder, self.engine.ranks):
            self.saver = BackgroundSaver(self.engine, self.folder)
        self.trackers.begin(self.history.lines)
        return self.saved_step

    def _open_folder(self, start: Start) -> None:
        checkpoints = self.folder.checkpoints
        before = self.folder.state()
        self._note_stream(self.saved_step)
        if before and before.model_step and not start.replace:  # that model stays in use until there is a new one
            self.state = self.state.updated(model_step=before.model_step)
        if before:
            places = {*before.earlier_folders, before.recipe["output_dir"]} - {str(self.recipe.output_dir)}
            self.state = self.state.updated(earlier_folders=sorted(places))
        self.folder.begin(self.recipe, self.state, self.history.lines, start.replace)
        if start.checkpoint and start.checkpoint.resolve().parent != checkpoints.folder.resolve():
            checkpoints.adopt(start.checkpoint, self.saved_step)
            best = self.history.best_step()
            if best and best != self.saved_step and (beside := start.checkpoint.with_name(f"step-{best}")).is_dir():
                checkpoints.adopt(beside, best)
        checkpoints.keep_only(step for step in checkpoints.steps() if step <= self.saved_step)

    def log(self, line: dict[str, Any]) -> None:
        self.history.lines.append(line)
        self._write(lambda: self.folder.log(line, self.samples))
        self.samples.clear()
        self.trackers.log(line)
        if self.saver:
            self.saver.check()

    def save_reference(self, reference: ReferenceCache) -> None:
        self._write(lambda: self.folder.put(REFERENCE, reference.to_bytes()))

    def save_checkpoint(self, step: int, by_first_rank: bool = False) -> None:
        """Where every rank writes its part, that goes on in the background."""
        if step <= self.saved_step:
            return
        self._finish_saving()
        data_state = self.dataset.state_dict(step)
        if data_state:  # a checkpoint can be used even if the run is killed
            self._note_stream(step)
            self._write(lambda: self.folder.save_state(self.state))
        saver = None if by_first_rank else self.saver
        progress = Progress(
            format_version=IN_PARTS if saver else WHOLE,
            step=step,
            loss_scale=(self.loss_scale.value, self.loss_scale.calm_steps),
            history=self.history.lines,
            identity=self.state.identity.to_json(),
            stream=data_state,
        )
        checkpoints = self.folder.checkpoints
        keep = self.recipe.trainer.keep_checkpoints
        best = self.history.best_step()

        def remove_older() -> None:
            self._write(lambda: checkpoints.keep_only([*checkpoints.steps()[:keep], best]))

        if saver:
            saver.start(progress, remove_older)
        else:
            state = self.engine.state()
            self._write(lambda: checkpoints.save(progress, state))
            deque(state, maxlen=0)  # the other ranks take part in gathering it
            remove_older()
        self.saved_step = step

    def _note_stream(self, step: int) -> None:
        self.state = self.state.having_streamed(self.dataset.state_dict(step))

    def _finish_saving(self) -> None:
        if self.saver:
            self.saver.finish()

    def save_model(self, last_step: int) -> int:
        """Returns the step whose weights were saved."""
        self._finish_saving()
        step = self.history.best_step() or last_step
        if step != last_step:
            if self.engine.ranks.from_first(lambda: self._is_whole(step)):
                self._restore(self.folder.checkpoints.path(step), step)
            else:
                step = last_step
        engine = self.engine
        has_adapter = self.exporter.adapter is not None
        is_by_layer = engine.lockstep and engine.ranks.size > 1 and not has_adapter
        weights = engine.weights_by_layer() if is_by_layer else iter([engine.weights(trained_only=has_adapter)])

        def write() -> None:
            with writing_folder(self.folder.model, Kind.MODEL, step) as partial:
                if is_by_layer:
                    self.exporter.save_streamed(weights, partial, self._shard_bytes(), Scratch(partial))
                else:
                    self.exporter.save(next(weights), partial)
                card = model_card(self.recipe, self.exporter, training_table(self.state, self.history, step), step)
                (partial / "README.md").write_text(card, encoding="utf-8")
            self._warn_of_what_is_older()

        with self.rescuing(step, lambda error: True):
            self._write(write)
        deque(weights, maxlen=0)  # the other ranks take part in gathering them
        return step

    def _shard_bytes(self) -> int:
        """Of one of the model's files, which the first rank holds whole: no more than a rank's share."""
        share = self.state.parameters * self.exporter.dtype.itemsize // self.engine.ranks.size
        return min(SHARD_BYTES, max(_SMALLEST_SHARD, share))

    def _warn_of_what_is_older(self) -> None:
        if manifest_of(self.folder.export, Kind.EXPORT).files:
            self.observer.warn(f"{self.folder.export} is of earlier weights. Renew it with `ftcli export --overwrite`")
        if older := self.folder.model_manifest().foreign():
            self.observer.warn(f"{self.folder.model} has new weights, and still holds your {listing(older, 4)}")

    @contextmanager
    def rescuing(self, step: int, after: Callable[[Exception], bool]) -> Iterator[None]:
        """For work that fails with the weights unharmed: checkpoints them, unless that needs ranks that go on."""
        try:
            yield
        except Exception as error:
            is_shared = isinstance(error, SharedError)
            can_save = is_shared or self.engine.ranks.size == 1 or not self.engine.lockstep
            if can_save and after(error) and not step % self.recipe.trainer.updates_per_batch:  # samples are not saved
                with suppress(Exception):  # the first failure is the one to report
                    self.save_checkpoint(step, by_first_rank=True)
            if is_shared:
                self.engine.ranks.gather(None)  # a rank that left now would have the first killed as it writes
            raise

    def end(self, status: Status, last_step: int, **facts: int | list[str]) -> RunState:
        """Records how the run ended, with more fields of run.json."""
        self._finish_saving()
        self._note_stream(last_step)
        state = self.state.updated(status=status, last_step=last_step, **facts)
        self._write(lambda: self.folder.save_state(state))
        self.engine.ranks.gather(None)  # no rank leaves, and so has the rest killed, while the first still writes
        return state

    def fail(self) -> None:
        """Records that the run failed, without waiting long for any other rank."""
        if self.saver:
            self.saver.finish_if_possible()
        if self.engine.ranks.first:
            with suppress(OSError):  # the disk may be what failed
                self.folder.save_state(self.state.updated(status="failed"))

    def check_space(self) -> None:
        """A run whose model cannot fit on the disk fails now, not at its end."""
        trained = self.state.trained_parameters
        whole = self.state.parameters
        model = (trained if self.exporter.saves_adapter else whole) * self.exporter.dtype.itemsize
        options = self.recipe.trainer
        free = self.engine.ranks.from_first(self.folder.free_bytes)
        checkpoint = trained * _CHECKPOINT_BYTES.get(self.recipe.optimizer.type, 12)
        wanted = model + checkpoint * (options.keep_checkpoints + 1 + bool(options.keep_best))
        space = f"{self.folder.path} has {free / 1e9:.2f} GB free"
        if free < model:
            raise RunError(f"{space}, and the model needs {model / 1e9:.2f}.\n  Free some, or change output_dir.")
        if free < wanted and not self.folder.checkpoints.steps():
            self.observer.warn(f"{space}, and the model and checkpoints may need {wanted / 1e9:.2f}")

    def _is_whole(self, step: int) -> bool:
        try:
            read_progress(self.folder.checkpoints.path(step))
        except DamagedError as error:
            self.observer.warn(f"The best checkpoint, step {step}, is damaged ({error}); saving the last step instead")
            return False
        return True

    def _restore(self, checkpoint: Path, step: int) -> None:
        """Each rank reads its own shards. Unless all reach the checkpoint, the first reads and sends whole tensors."""
        ranks = self.engine.ranks
        seen = ranks.gather(fingerprint(checkpoint))
        if seen.count(seen[0]) == ranks.size:
            self.engine.restore(StoredState(checkpoint).read, step)
            return
        stored = StoredState(checkpoint) if ranks.first else None
        self.engine.restore(lambda key, span: ranks.broadcast(stored.read(key) if stored else None)[span], step)

    def _write(self, action: Callable[[], None]) -> None:
        if self.engine.ranks.first:
            with self.folder.writing():
                action()
