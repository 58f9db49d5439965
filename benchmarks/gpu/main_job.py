"""Proves the main job, as a user runs it: `ftcli init` and `ftcli train` on Banking77, with the 1B model.

The compiled run must stay on the fastest path, and must have the losses of a run that is not compiled.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import MAIN_JOB_ROWS, Task
from benchmarks.gpu.stages import Stage, enter, save_figures

_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}  # on each step's loss, as a share of it
_FALLBACKS = ("does not suit", "do not suit", "Going on without", "Out of memory")


def faults(state: dict[str, Any], output: str, on_gpu: bool) -> list[str]:
    """Returns the ways in which a compiled run left the fastest path, by its run.json and what it printed."""
    expected = {
        "layout": "tree",
        "head": "chunked",
    }
    found = [f"{key} is {state[key]}" for key, value in expected.items() if state[key] != value]
    proven = {*state["optimizations"], *(state["race"]["without"] if on_gpu else ())}
    needed = {"compile", *(("flex", "flash2", "liger", "training_graphs") if on_gpu else ())}
    found += [f"{name} did not pass the self-check" for name in sorted(needed - proven)]
    return found + [line for line in output.splitlines() if any(words in line for words in _FALLBACKS)]


def _losses(run: str) -> list[float]:
    lines = map(json.loads, Path(run, "metrics.jsonl").read_bytes().splitlines())
    return [line["loss"] for line in lines]


def main(task: Task) -> None:
    ftcli = [sys.executable, "-m", "ftcli"]
    rows = str(Path(task.subject, MAIN_JOB_ROWS))
    subprocess.run(
        [*ftcli, "init", rows, "--base-model", task.model_folder("1b"), "--output", "recipe.yaml"], check=True
    )

    enter(Stage.LOAD)
    train = [*ftcli, "train", "recipe.yaml", f"trainer.max_steps={5 if task.rehearse else 40}"]
    train += [f"trainer.precision={task.precision}"]
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    runs = {
        "compiled": subprocess.Popen([*train, "engine.compile=true", "output_dir=compiled"], **streams),
        "plain": subprocess.Popen([*train, "engine.compile=false", "output_dir=plain"], **streams),
    }
    outputs = {}
    for name, run in runs.items():
        outputs[name] = run.communicate()[0]
        print(f"The {name} run:\n{outputs[name]}")
        if run.returncode:
            sys.exit(f"The {name} run ended with status {run.returncode}")

    losses = {name: _losses(name) for name in runs}
    pairs = zip(losses["compiled"], losses["plain"], strict=True)
    difference = max(abs(compiled / plain - 1) for compiled, plain in pairs)
    save_figures({"losses": losses, "difference": difference})
    found = faults(json.loads(Path("compiled/run.json").read_bytes()), outputs["compiled"], task.on_gpu)
    if not difference <= _TOLERANCE[task.precision]:
        found.append(f"the compiled run's losses differ by {difference:.0e}")
    if found:
        sys.exit("; ".join(found))


if __name__ == "__main__":
    main(Task.from_command_line())
