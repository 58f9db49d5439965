"""The one training loop. It knows no algorithm, layout or engine."""

import time
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ftcli.errors import RunError
from ftcli.model.export import Exporter
from ftcli.optim.schedules import LearningRate
from ftcli.recipe.schema import Recipe
from ftcli.run.card import model_card
from ftcli.run.folder import RunFolder
from ftcli.run.step import Metrics, Stepper
from ftcli.trainers.base import Trainer


class Observer(Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def metrics(self, line: dict[str, Any], total_steps: int) -> None: ...


@dataclass
class Run:
    recipe: Recipe  # with defaults resolved
    facts: dict[str, Any]  # for run.json
    trainer: Trainer
    stepper: Stepper
    rate: LearningRate
    exporter: Exporter
    folder: RunFolder
    observer: Observer
    history: list[dict[str, Any]] = field(default_factory=list)

    def train(self) -> None:
        with self.folder.running(self.recipe, self.facts):
            try:
                self._loop()
            except torch.OutOfMemoryError as error:
                fix = "Lower trainer.micro_batch_tokens or the length limit, or set trainer.activation_checkpointing."
                raise RunError(f"The device ran out of memory.\n  {fix}") from error
            self._save_model()

    def _loop(self) -> None:
        total, eval_every = self.rate.total, self.recipe.trainer.eval_every
        self._evaluate(0)
        for step in range(1, total + 1):
            started = time.perf_counter()
            metrics = self.stepper.train(step, self.trainer.plan(step), self.rate.at(step))
            self._log("train", step, metrics | {"seconds": time.perf_counter() - started})
            if step == total or (eval_every and step % eval_every == 0):
                self._evaluate(step)

    def _evaluate(self, step: int) -> None:
        if term := self.trainer.evaluation():
            self._log("eval", step, self.stepper.evaluate(step, term))

    def _log(self, split: str, step: int, metrics: Metrics) -> None:
        line = {"split": split, "step": step, **metrics}
        self.folder.log(line)
        self.history.append(line)
        self.observer.metrics(line, self.rate.total)

    def _save_model(self) -> None:
        weights = self.stepper.engine.weights(trained_only=self.exporter.adapter is not None)
        with self.folder.writing_model() as folder:
            self.exporter.save(weights, folder)
            card = model_card(self.recipe, self.exporter, self.history)
            (folder / "README.md").write_text(card, encoding="utf-8")
