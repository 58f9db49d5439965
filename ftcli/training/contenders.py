"""Trains the contenders of `optimizer.learning_rate: auto` in turn, on the one loaded model.

Each contender is a run of its own, in checkpoints/rate-R/, that pauses at the end of a round. They all begin from
checkpoints/step-0, and the run then resumes from the winner's checkpoint. So a race works wherever resuming does: on
every engine and optimizer, with no more memory than one run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ftcli.errors import NotFiniteError
from ftcli.optim.rate_race import Contender, Heat, RateRace
from ftcli.runs.checkpoints import Progress, read_progress
from ftcli.runs.history import History
from ftcli.runs.resume import latest_checkpoint
from ftcli.runs.state import RunState, Start
from ftcli.training.loop import Run


@dataclass
class RacedRun:
    """A run whose learning rate is still to be chosen."""

    run: Run
    race: RateRace
    rewind: Callable[[Progress], None]  # brings the data and the trainer to a checkpoint, which may be an earlier one

    @property
    def history(self) -> History:
        return self.run.history

    def train(self, start: Start) -> RunState:
        """Decides the race and trains on at the winning rate, unless it is stopped. Returns what run.json holds."""
        run = self.run
        writer = run.writer
        writer.open_folder(start)
        with run.under_way():
            run.evaluate(0)
            writer.save_checkpoint_zero()
            while heat := self.race.next_heat():
                signal = self._run_heat(heat)
                if signal:
                    return writer.end("stopped", last_step=0, signal=signal)
            winner = self.race.best_rate()
            self._record(self.race.model_copy(update={"winner": winner}))
        run.observer.note(f"Going on at the learning rate {winner:g}")
        return run.at_rate(winner).train(self._rewound(winner))

    def _run_heat(self, heat: Heat) -> int:
        """Trains a contender to the end of its round, and records its losses. Returns any signal that stopped it."""
        run = self.run
        run.observer.note(f"Trying the learning rate {heat.rate:g} up to step {heat.last_step:,}")
        writer = run.writer.for_contender(heat.rate)
        contender = replace(run, writer=writer, pause_at=heat.last_step).at_rate(heat.rate)
        has_failed = False
        try:
            signal = contender.train(self._rewound(heat.rate)).signal
            if signal:
                return signal
        except NotFiniteError:
            writer.checkpointer.finish()
            has_failed = True
            run.observer.note(f"At the learning rate {heat.rate:g}, the loss or gradient became NaN or infinite")
        # Under max_drift these include its term, so a rate that needs a heavy weight to hold the limit pays for that.
        losses = [line["loss"] for line in writer.history.steps]
        self._record(self.race.having(Contender(rate=heat.rate, losses=losses, has_failed=has_failed)))
        if any(counts["epochs_begun"] > 1 for counts in writer.state.streamed.values()):
            run.observer.warn("The stream has begun to repeat its rows, so this round of the race does not count")
            rounds = [last_step for last_step in self.race.rounds if last_step < heat.last_step]
            self._record(self.race.model_copy(update={"rounds": rounds}))
        run.writer.keep_contenders(self.race.finalists())
        return 0

    def _record(self, race: RateRace) -> None:
        self.race = race
        self.run.writer.update_state(rate_race=race)

    def _rewound(self, rate: float) -> Start:
        """Returns where the contender at this rate goes on, having brought the data and the trainer there."""
        start = self.run.stepper.engine.ranks.from_first(lambda: self._latest_checkpoint(rate))
        assert start.progress is not None
        self.rewind(start.progress)
        return start

    def _latest_checkpoint(self, rate: float) -> Start:
        """Returns the contender's latest whole checkpoint, or else that of step 0, from which it trains the same."""
        folder = self.run.writer.folder
        zero = folder.checkpoints.path(0)
        latest = latest_checkpoint(folder.contender(rate), self.run.observer)
        return latest or Start(checkpoint=zero, progress=read_progress(zero))
