"""Runs trials as `ftcli train` would, in processes that share no devices."""

import math
import os
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ftcli.commands.sweep.space import Settings
from ftcli.engines.devices import device_type, process_count
from ftcli.errors import InputError
from ftcli.recipe.schema import Recipe
from ftcli.worker import Worker, WorkerError

_HOST = "ftcli.cli.trial_host:TrialHost"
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
        raise InputError(f"--parallel: there are GPUs for {len(slots)} trials at once.\n  Write {len(slots)} or less.")
    return slots[:parallel]


class TrialRunner:
    """Trains one slot's trials, one at a time, in a process that ends if the sweep's does.

    The process stays for the next trial, which may then use the model that it has loaded. It is in a separate session,
    so it gets signals only from here.
    """

    def __init__(self, slot: Slot) -> None:
        self.settings: Settings = {}  # of its latest trial
        self._slot = slot
        self._worker: Worker | None = None
        self._thread = ThreadPoolExecutor(1)
        self._call: Future[dict[str, Any]] = Future()
        self._is_stopping = False

    def start(self, settings: Settings, recipe: Path, overrides: list[str], log: Path) -> None:
        """Starts a trial. What it prints is added to `log`."""
        self.settings = settings
        self._is_stopping = False
        if self._worker is None:
            with log.open("ab") as messages:
                self._worker = Worker.start(_HOST, os.environ | self._slot, messages)
        call = partial(self._worker.call, timeout=math.inf, since=time.monotonic)
        self._call = self._thread.submit(call, "train", recipe, overrides, log)

    def has_ended(self) -> bool:
        return self._call.done()

    def stop(self) -> None:
        """Asks the trial to save and end. Only the first call signals it, as a second signal ends it at once."""
        if self._worker and not self._is_stopping and not self.has_ended():
            self._is_stopping = True
            with suppress(ProcessLookupError):
                os.kill(self._worker.pid, signal.SIGTERM)

    def result(self) -> dict[str, Any]:
        """Waits for the trial to end. Returns what `train --json` printed, or an error in the same form."""
        try:
            result = self._call.result()
        except WorkerError as error:
            result = {"error": f"Training {error}"}
        # A failure may have left the process unsound, and a signal that came as the trial finished may yet end it.
        if "error" in result or (self._is_stopping and result.get("status") != "stopped"):
            self.end_process()
        return result

    def end_process(self) -> None:
        """Ends the process, and so frees its devices. A later trial gets a new one."""
        if self._worker:
            self._worker.close()
        self._worker = None
