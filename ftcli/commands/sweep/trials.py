"""Runs trials as `ftcli train` commands, which share no devices."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ftcli.engines.devices import device_type, process_count
from ftcli.engines.launch import FOLLOWS, train_command
from ftcli.errors import InputError
from ftcli.recipe.schema import Recipe

Slot = dict[str, str]  # the environment variables that give a trial its devices


def slots_for(recipe: Recipe, parallel: int | None) -> list[Slot]:
    """Returns the environment variables of each trial that can run at once, which give it its GPUs or threads.

    A trial gets a GPU, or as many as engine.processes says. On CPUs, `parallel` trials share the cores.
    """
    size = 1 if recipe.engine.processes == "auto" else recipe.engine.processes
    if device_type(recipe.engine.device, alone=False) != "cuda":
        if not parallel:
            return [{}]
        threads = max(1, (os.cpu_count() or 1) // (parallel * size))
        return [{"OMP_NUM_THREADS": str(threads)}] * parallel
    count = process_count(recipe.updated("engine", processes="auto"))
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    slots = [{"CUDA_VISIBLE_DEVICES": ",".join(names[i : i + size])} for i in range(0, count - size + 1, size)]
    if parallel and parallel > len(slots):
        raise InputError(f"--parallel: there are GPUs for {len(slots)} trials at once.\n  Write that, or less.")
    return slots[:parallel]


class TrialProcess:
    """This is a running `ftcli train`, which ends if the sweep's process does.

    It is in a separate session, so it gets signals only from here.
    """

    def __init__(self, recipe: Path, overrides: Sequence[str], slot: Slot, log: Path) -> None:
        self.slot = slot
        self.is_stopping = False
        self._stdout = tempfile.TemporaryFile()  # noqa: SIM115 (`result` closes it)
        command = train_command([str(recipe), *overrides])
        environment = os.environ | slot | {FOLLOWS: "1"}
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=self._stdout,
                stderr=errors,
                env=environment,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        """Asks the trial to save and exit. Only the first call signals it, as a second signal ends it at once."""
        if not self.is_stopping:
            self.is_stopping = True
            self._process.send_signal(signal.SIGTERM)

    def result(self) -> dict[str, Any]:
        """Waits for the trial to end. Returns what `train --json` printed, or an error in the same form."""
        status = self._process.wait()
        with self._process, self._stdout as stdout:
            stdout.seek(0)
            return json.loads(stdout.read() or "{}") or {"error": f"Training ended with status {status}."}
