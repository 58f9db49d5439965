"""Runs the one training loop, which knows no algorithm, layout or engine.

Each time round, it asks the trainer for a step's terms, has the Stepper apply them, and then logs, evaluates and saves.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from ftcli.data.dataset import Dataset
from ftcli.errors import FtcliError, TooLargeError, is_out_of_memory
from ftcli.forward.transfer import Stopwatch
from ftcli.observer import Observer
from ftcli.optim.optimizers import set_head_rate
from ftcli.optim.schedules import LearningRate
from ftcli.recipe.optimizers import Schedule
from ftcli.recipe.trainers import Trainer as Options
from ftcli.recipe.values import seconds
from ftcli.runs.history import History
from ftcli.runs.state import RunState, Start
from ftcli.training.reference import ReferenceCache
from ftcli.training.run_writer import RunWriter
from ftcli.training.speed import Speedometer
from ftcli.training.step import Stepper
from ftcli.training.stopping import StopRequest
from ftcli.training.terms import Metrics
from ftcli.training.trainer import Trainer


class _Started(NamedTuple):
    """A step that the device has been given."""

    step: int
    read_metrics: Callable[[], Metrics]
    watch: Stopwatch
    measured_tokens: int


@dataclass
class Run:
    """A built run: it takes steps, evaluates and saves until it finishes or is stopped."""

    options: Options
    dataset: Dataset
    trainer: Trainer
    stepper: Stepper
    reference: ReferenceCache
    rate: LearningRate
    writer: RunWriter
    stop: StopRequest
    observer: Observer
    speed: Speedometer
    task_metrics: Callable[[int], Metrics] | None = None  # of the model's answers, after a step
    failing_tools: Callable[[], list[str]] = list
    measure_drift: Callable[[], float | None] = lambda: None
    head_rate: float | None = None  # the peak rate of the output layer, if that has its own
    pause_at: int | None = None  # a step after which it saves and stops, as a contender in a race of rates does
    _unlogged: _Started | None = None

    @property
    def history(self) -> History:
        return self.writer.history

    def at_rate(self, peak: float) -> "Run":
        """Returns this run with another peak learning rate. The two share their model, so only one can train."""
        self.writer.state = self.writer.state.updated(learning_rate=peak)
        if self.head_rate:
            set_head_rate(self.stepper.engine.optimizer, self.head_rate / peak)
        return replace(self, rate=replace(self.rate, peak=peak))

    def train(self, start: Start) -> RunState:
        """Trains from `start` until the run finishes or is stopped, and returns what run.json then holds."""
        if start.checkpoint:  # the policy is the reference only until the checkpoint replaces its weights
            self.reference.fill(self.stepper.runner)
        step = self.writer.begin(start)
        with self.under_way(), self.speed.watching():
            return self._loop(step)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Completes the reference's scores, and from then on lets a signal wait for a save. It records a failure."""
        try:
            self.reference.fill(self.stepper.runner, lambda: self.writer.save_reference(self.reference))
            self.stop.patient = True
            yield
        except Exception:
            self.writer.fail()
            raise

    def _loop(self, step: int) -> RunState:
        """Evaluates and saves after `step`, takes the next step, and repeats. So a resumed run enters where it left."""
        history = self.history
        saved_at = time.monotonic()
        while True:
            signal, save = self._agree(step, saved_at)
            done = step == self.rate.total
            if not signal and self.evaluate(step):  # a stop does not wait for an evaluation; the resumed run does it
                signal, _ = self._agree(step, saved_at)
                save = save or step == history.best_step()
                done = done or (history.stalled() and self.pause_at is None)
            pauses = self.pause_at is not None and step >= self.pause_at
            # Only a constant schedule can be extended, which needs a checkpoint of the last step.
            if signal or pauses or save or (step == self.rate.total and self.rate.schedule == Schedule.CONSTANT):
                self._log_step()
                self.writer.save_checkpoint(step)
                saved_at = time.monotonic()
                self.speed.restart()
            if signal or pauses:
                return self.writer.end("stopped", last_step=step, signal=signal or 0)
            if done:
                self.stepper.runner.scorer.optimizations.replay.release()  # saving may need the memory
                model_step = self.writer.save_model(step, self.measure_drift)
                failing_tools = self.failing_tools()
                return self.writer.end("finished", last_step=step, model_step=model_step, failing_tools=failing_tools)
            step += 1
            self._take_step(step)

    def _take_step(self, step: int) -> None:
        """Starts the step, and logs it. If the Stepper runs ahead, it logs the step before instead."""
        runner = self.stepper.runner
        watch = Stopwatch(runner.scorer.device)
        runner.measured_tokens = 0
        with self._rescuing(step - 1, _is_harmless):  # such as a bad row, or a reward that fails
            upcoming = self.dataset.examples(step + 1)
            terms = self.trainer.plan(step)
        if step < self.rate.total:
            runner.prefetch(upcoming)
        with self._rescuing(step - 1, lambda error: isinstance(error, TooLargeError)):
            read_metrics = self.stepper.start(step, terms, self.rate.at(step))
        watch.stop()
        self._log_step()
        self._unlogged = _Started(step, read_metrics, watch, runner.measured_tokens)
        if not self.stepper.runs_ahead:
            self._log_step()

    def _log_step(self) -> None:
        """Waits for any step that is started and not logged, and logs it. Raises if that step has failed."""
        started, self._unlogged = self._unlogged, None
        if started:
            metrics = started.read_metrics()
            seconds = started.watch.seconds()
            counts = metrics["computed_tokens"], metrics["scored_tokens"], started.measured_tokens
            self._log("train", started.step, metrics | {"seconds": seconds} | self.speed.metrics(seconds, *counts))

    @contextmanager
    def _rescuing(self, step: int, after: Callable[[Exception], bool]) -> Iterator[None]:
        """Saves a checkpoint of `step` if the enclosed work fails, but only once that step is known to be sound."""
        try:
            yield
        except Exception:
            self._log_step()
            with self.writer.rescuing(step, after):
                raise

    def _agree(self, step: int, saved_at: float) -> tuple[int | None, bool]:
        """Returns the signal that is to stop the run, if any, and whether a checkpoint is due.

        Signals and clocks differ between ranks, so a signal to any rank stops all, and any rank's clock saves for all.
        """
        if step % self.options.updates_per_batch:  # the samples in use are not saved
            return None, False
        every = self.options.save_every
        if isinstance(every, str):
            is_due = time.monotonic() - saved_at >= seconds(every)
        else:
            is_due = bool(every and step % every == 0)
        signals, dues = zip(*self.stepper.engine.ranks.gather((self.stop.number, is_due)), strict=True)
        return next(filter(None, signals), None), any(dues)

    def evaluate(self, step: int) -> bool:
        """Evaluates if that is due, and returns whether the step has an evaluation. A logged one is not run again."""
        every = self.options.eval_every
        assert not isinstance(every, str)  # epochs have been made steps
        if not (step in (0, self.rate.total) or (every and step % every == 0)):
            return False
        self._log_step()
        if step not in self.writer.history.evaluations:
            with self.writer.rescuing(step, _is_harmless):
                term = self.trainer.evaluation(step)
            if term is None:
                return False
            with self.writer.rescuing(step, is_out_of_memory):
                metrics = self.stepper.evaluate(step, term)
            if self.task_metrics:
                with self.writer.rescuing(step, _is_harmless):
                    metrics |= self.task_metrics(step)
            self._log("eval", step, metrics)
            self.speed.restart()
        return True

    def _log(self, split: str, step: int, metrics: Metrics) -> None:
        line = {"split": split, "step": step, **metrics}
        self.writer.log(line)
        self.observer.metrics(line, self.rate.total)


def _is_harmless(error: Exception) -> bool:
    """Returns whether the weights are still sound after this error, when it comes from work that does not train."""
    return isinstance(error, FtcliError) or is_out_of_memory(error)
