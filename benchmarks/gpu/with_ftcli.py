"""Trains a case with ftcli, at its defaults for a long run on a GPU that it has to itself."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.gpu import reward
from benchmarks.gpu.cases import Task
from benchmarks.gpu.meter import STEPS, Meter, Step
from benchmarks.gpu.stages import Stage, enter
from benchmarks.peers.job import GROUP, LEARNING_RATE, RANK, SEED
from ftcli import Observer
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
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
        "precision": task.precision,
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
        "engine": {"device_memory": f"{task.gpu_bytes / 1e9}GB", "compile": "auto" if task.compiles else False},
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


def main(task: Task) -> None:
    path = Path("recipe.yaml")
    path.write_text(json.dumps(recipe(task), indent=1))
    observer = Metered(Meter(task, "transformers"))
    enter(Stage.LOAD)
    with join(sharded=False) as ranks:
        train_on_rank(load_recipe(path), Request(), ranks, StopRequest(), observer)


if __name__ == "__main__":
    main(Task.from_command_line())
