"""Trains a case with ftcli, at its defaults for a long run on a GPU that it has to itself."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.gpu import reward
from benchmarks.gpu.cases import Task
from benchmarks.gpu.meter import STEPS, Meter, Step
from benchmarks.gpu.stages import SKIPPED, Stage, alone, enter, save_figures
from benchmarks.peers.job import GROUP, LEARNING_RATE, RANK, SEED
from ftcli import Observer
from ftcli.commands.train import train_on_rank
from ftcli.engines.base import Engine
from ftcli.engines.joining import join
from ftcli.forward.verify import Optimization
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.runs.state import RaceResult
from ftcli.training.race import Course, race
from ftcli.training.runner import ModelRunner
from ftcli.training.step import Stepper
from ftcli.training.stopping import StopRequest


def recipe(task: Task) -> dict[str, Any]:
    case = task.case
    workload = task.workload
    base_model = {"name": str(task.model_folder(case.model))}
    if case.method == "qlora":
        base_model["quantization"] = "nf4"
    adapter = {"r": RANK, "alpha": 2 * RANK, "experts": case.model == "experts"}
    trainer = {
        "type": workload.trainer,
        "batch_size": workload.batch_size,
        "max_steps": STEPS,
        "precision": "fp8" if task.variant == "fp8" else task.precision,
        "seed": SEED,
    }
    if workload.trainer == "grpo":
        trainer["rewards"] = [f"{reward.__file__}:even_share"]
        trainer["group_size"] = GROUP
        trainer["sampling"] = {"max_new_tokens": workload.sample_tokens}
    return {
        "base_model": base_model,
        "adapter": None if case.method == "full" else adapter,
        "data": {"train": str(task.workload_folder(case.workload) / "rows.jsonl"), "shuffle": False},
        "trainer": trainer,
        "optimizer": {"learning_rate": LEARNING_RATE, "schedule": "constant", "warmup": 0},
        "engine": {
            "device_memory": f"{task.gpu_bytes / 1e9}GB",
            "compile": False if task.variant == "uncompiled" else "auto",
        },
        "output_dir": "run",
    }


class Metered(Observer):
    """Passes a run's steps to the meter, and notes how the run was set up."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.meter.figures["warnings"] = []

    def note(self, text: str) -> None:
        print(text)
        if text.startswith("Memory: "):
            self.meter.figures["how"] = text.rpartition("), for ")[2]
        if text.startswith("Running on"):  # the model is loaded and checked, and dpo's reference pass is still to come
            self.meter.figures["how"] = f"{text.partition(': ')[2]}; {self.meter.figures['how']}"
            self.meter.start()

    def warn(self, text: str) -> None:
        self.note(text)
        self.meter.figures["warnings"].append(text)
        if text.startswith("Out of memory") and not self.meter.task.has_whole_gpu:
            sys.exit("Other jobs hold memory, and smaller micro-batches would not be the defaults")

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        if line["step"] == 1:
            state = json.loads(Path("run/run.json").read_bytes())
            self.meter.figures["estimated_bytes"] = state["memory"]["total"]
            self.meter.figures["trained_parameters"] = state["trained_parameters"]
        self.meter.step(Step(line["loss"], line["grad_norm"], line.get("sample_length", 0), line["computed_tokens"]))


def _race(meter: Meter, runner: ModelRunner, engine: Engine, entries: Sequence[Optimization], course: Course) -> Any:
    """Takes the place of ftcli's race, whose times mean nothing beside other jobs. Only a race's own job runs it."""
    if meter.task.variant != "race":
        return RaceResult([], course.budgets[0])
    enter(Stage.TRAIN)
    proven = runner.scorer.optimizations.names
    race(runner, engine, entries[-1:], replace(course, budgets=course.budgets[:1]))  # so that it compiles now
    runner.scorer.optimizations.use(proven, is_verified=True)
    with alone():
        result = race(runner, engine, entries, course)
    save_figures({"race": result.seconds, "winner": result.label})
    sys.exit(0)


def main(task: Task) -> None:
    if task.variant == "race" and not task.on_gpu:
        print("only a GPU has a race")
        sys.exit(SKIPPED)
    if task.rehearse:  # its models are too narrow for FP8
        patch("ftcli.forward.fused.fp8.NARROWEST", 16).start()
    if task.case.is_context:  # its one timed step must not be queued behind the step before
        patch("ftcli.build.run.Stepper", lambda *given: Stepper(*given[:4])).start()
    path = Path("recipe.yaml")
    path.write_text(json.dumps(recipe(task), indent=1))
    observer = Metered(Meter(task, "transformers"))
    enter(Stage.LOAD)
    with join(sharded=False) as ranks, patch("ftcli.build.race.race", partial(_race, observer.meter)):
        train_on_rank(load_recipe(path), Request(), ranks, StopRequest(), observer)


if __name__ == "__main__":
    main(Task.from_command_line())
