"""One run of ftcli, with its defaults for speed and memory."""

from pathlib import Path
from typing import Any

from benchmarks.peers.job import Clock
from ftcli import Observer
from ftcli.commands.train import train_on_rank
from ftcli.engines.joining import join
from ftcli.recipe.load import load_recipe
from ftcli.runs.resume import Request
from ftcli.training.stopping import StopRequest


class Timed(Observer):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def note(self, text: str) -> None:
        if text.startswith("Running on"):  # the models are loaded and checked; the reference pass is still to come
            self.clock.start()

    warn = note  # which it is if the self-check has fallen back

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        self.clock.step(line["loss"], line["grad_norm"], line.get("sample_length", 0))
        self.clock.result.computed_tokens += line["computed_tokens"]
        self.clock.result.scored_tokens += line["scored_tokens"]


if __name__ == "__main__":
    clock = Clock()
    with join(sharded=False) as ranks:
        recipe = load_recipe(Path(clock.job.folder, "recipe.yaml"))
        train_on_rank(recipe, Request(overwrite=True), ranks, StopRequest(), Timed(clock))
    clock.save()
