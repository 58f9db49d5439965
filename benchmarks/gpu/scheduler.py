"""Runs jobs side by side on one GPU, and suspends the others while a job is timed.

Importing and compiling take most of a job's time, on one core and with little GPU memory. So a job asks for memory in
stages: first for its weights, and only later for its steps. Requests are granted in the order of the jobs.
"""

import json
import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu.stages import FIGURES, POLL_SECONDS, SKIPPED, Stage
from ftcli.processes import started

_ENDING_SECONDS = 3  # for an interrupted job to print where it was, or which tests had failed
_OUT_OF_MEMORY = re.compile("out of memory|negligible GPU memory", re.IGNORECASE)  # the second is Unsloth's


@dataclass(frozen=True)
class Job:
    """A command, and what it needs of the machine."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    memory: Mapping[Stage, float] = field(default_factory=dict)  # the GPU's bytes that it holds from each stage on
    cores: int = 1
    after: tuple[str, ...] = ()  # earlier jobs that must pass first
    seconds: float = 360  # it is ended after running so long; waits and suspensions do not count
    seconds_alone: float = 60  # likewise, for the time that it keeps the others suspended
    if_out_of_memory: "Job | None" = None  # what to try in its place


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    CUT_OFF = "cut off"  # by the benchmark's time limit
    NOT_STARTED = "not started"


@dataclass(frozen=True)
class Result:
    """How a job ended."""

    status: Status
    cause: str = ""  # why it did not pass
    seconds_to: dict[str, float] = field(default_factory=dict)  # each stage that it reached, and its "end"
    figures: dict[str, Any] = field(default_factory=dict)


class _Running:
    """A job's process and the processes that it has started."""

    def __init__(self, job: Job, folder: Path, memory: float) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.job = job
        self.folder = folder
        self.memory = memory
        self.seconds = 0.0
        self.seconds_to: dict[str, float] = {}
        self.waits_for: Stage | None = None
        self._suspended: list[psutil.Process] = []
        self._closing = ExitStack()
        self.process, self.log = self._closing.enter_context(started(job.command, folder, job.environment))

    def read_request(self) -> None:
        for stage in Stage:
            if stage not in self.seconds_to and stage.request(self.folder).exists():
                self.seconds_to[stage] = self.seconds
                self.waits_for = stage

    def grant_request(self) -> None:
        assert self.waits_for
        self.waits_for.grant(self.folder).touch()
        self.waits_for = None

    def suspend(self) -> None:
        self._suspended = self._family()
        _send(self._suspended, signal.SIGSTOP)

    def resume(self) -> None:
        _send(self._suspended, signal.SIGCONT)
        self._suspended = []

    def interrupt(self) -> None:
        self.resume()
        self.process.send_signal(signal.SIGINT)

    def close(self) -> str:
        """Ends the processes that are left, and returns the job's output."""
        _send(self._family(), signal.SIGKILL)
        _wait_until(lambda: not self._family())  # so that their memory is free for the next job
        self._closing.close()
        return self.log.read_text(errors="replace")

    def _family(self) -> list[psutil.Process]:
        """Returns the job's session. `doctor` gives its worker another process group, and a child may be orphaned."""
        family = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    family.append(process)
        return family


def _send(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _last_words(output: str) -> str:
    """Returns the first line of the exception that a job's output ends with, or else its last line."""
    _, has_traceback, frames = output.rpartition("Traceback (most recent call last):\n")
    unindented = [line for line in frames.splitlines() if line and not line[0].isspace()]
    if not unindented:
        return "it printed nothing"
    return unindented[0] if has_traceback else unindented[-1]


def _wait_until(have_ended: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _ENDING_SECONDS
    while not have_ended() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


@dataclass
class Scheduler:
    """Shares a machine among jobs."""

    memory: float  # the GPU's bytes
    cores: int
    folder: Path  # gets a working directory for each job
    logs: Path  # gets each job's output
    on_result: Callable[[str, Result], None]

    def run(self, jobs: Sequence[Job], seconds: float) -> None:
        """Runs the jobs until the time is up, and gives `on_result` a result for each."""
        self._order = [job.name for job in jobs]
        self._pending = list(jobs)
        self._running: list[_Running] = []
        self._timed: _Running | None = None
        self._statuses: dict[str, Status] = {}
        self._retried: set[str] = set()
        self.logs.mkdir(parents=True, exist_ok=True)
        before = time.monotonic()
        deadline = before + seconds - _ENDING_SECONDS
        try:
            while (self._pending or self._running) and before < deadline:
                time.sleep(POLL_SECONDS)
                now = time.monotonic()
                self._tick(now - before)
                before = now
        finally:
            self._stop(list(self._running), Status.CUT_OFF, "the benchmark's time was up")
            for job in self._pending:
                self._record(job.name, Result(Status.NOT_STARTED, "the benchmark's time was up"))

    def _tick(self, elapsed: float) -> None:
        for running in [self._timed] if self._timed else list(self._running):
            if not running.waits_for:
                running.seconds += elapsed
            running.read_request()
            self._check(running)
        self._grant_requests()
        if not self._timed:
            self._start_jobs()

    def _check(self, running: _Running) -> None:
        """Finishes a job that has exited or has run too long."""
        job = running.job
        exit_status = running.process.poll()
        if exit_status is not None:
            status = {0: Status.PASSED, SKIPPED: Status.SKIPPED}.get(exit_status, Status.FAILED)
            self._finish(running, status, f"it was ended by signal {-exit_status}" if exit_status < 0 else "")
        elif running is self._timed:
            if running.seconds - running.seconds_to[Stage.ALONE] > job.seconds_alone:
                self._stop([running], Status.FAILED, f"its timed steps took over {job.seconds_alone:.0f} seconds")
        elif running.seconds - self._seconds_alone(running) > job.seconds:
            self._stop([running], Status.FAILED, f"it ran for over {job.seconds:.0f} seconds")

    @staticmethod
    def _seconds_alone(running: _Running) -> float:
        if Stage.SHARED not in running.seconds_to:  # it may be waiting for its turn
            return 0
        return running.seconds_to[Stage.SHARED] - running.seconds_to[Stage.ALONE]

    def _grant_requests(self) -> None:
        is_earlier_job_waiting = False
        for running in sorted(self._running, key=lambda running: self._order.index(running.job.name)):
            stage = running.waits_for
            if not stage or self._timed not in (None, running):
                continue
            memory = min(self.memory, running.job.memory.get(stage, running.memory))
            if memory > running.memory:
                # A job that has loaded frees its memory by finishing, so only a new load must wait its turn.
                must_queue = is_earlier_job_waiting and stage == Stage.LOAD
                if must_queue or not self._is_safe(running.job, memory):
                    is_earlier_job_waiting = True
                    continue
            running.memory = memory
            if stage == Stage.ALONE:
                self._begin_timing(running)
            elif stage == Stage.SHARED:
                self._end_timing()
            running.grant_request()

    def _is_safe(self, job: Job, memory: float) -> bool:
        """Says whether every job could still finish, in some order, if `job` held this much. The banker's algorithm."""
        holders = [(running.job, running.memory) for running in self._running if running.job is not job]
        holders.append((job, memory))
        free = self.memory - sum(held for _, held in holders)
        still_needed = [(min(self.memory, max(job.memory.values(), default=0)) - held, held) for job, held in holders]
        for needed, held in sorted(still_needed):
            if needed > free + 1e-9 * self.memory:  # which allows for rounding
                return False
            free += held
        return True

    def _start_jobs(self) -> None:
        """Starts jobs strictly in order, so that a later job takes no memory from a job that matters more."""
        while self._pending:
            job = self._pending[0]
            if not all(name in self._statuses for name in job.after):
                return
            failed = [name for name in job.after if self._statuses[name] != Status.PASSED]
            memory = min(self.memory, job.memory.get(Stage.START, 0))
            cores = job.cores + sum(running.job.cores for running in self._running)
            if failed:
                self._record(job.name, Result(Status.SKIPPED, f"{failed[0]} did not pass"))
            elif self._running and (cores > self.cores or not self._is_safe(job, memory)):
                return
            else:
                self._running.append(_Running(job, self.folder / job.name, memory))
            del self._pending[0]

    def _begin_timing(self, timed: _Running) -> None:
        self._timed = timed
        for running in self._running:
            if running is not timed:
                running.suspend()

    def _end_timing(self) -> None:
        self._timed = None
        for running in self._running:
            running.resume()

    def _stop(self, stopped: Sequence[_Running], status: Status, cause: str) -> None:
        for running in stopped:
            running.interrupt()
        _wait_until(lambda: all(running.process.poll() is not None for running in stopped))
        for running in stopped:
            self._finish(running, status, cause)

    def _finish(self, running: _Running, status: Status, cause: str) -> None:
        """Keeps the job's log and figures. Without a `cause`, a job that did not pass gets one from its output."""
        job = running.job
        output = running.close()
        self._running.remove(running)
        if running is self._timed:
            self._end_timing()
        with (self.logs / f"{job.name}.log").open("a" if job.name in self._retried else "w") as log:
            log.write(output)

        if status == Status.FAILED and job.if_out_of_memory and _OUT_OF_MEMORY.search(output):
            self._retried.add(job.name)
            self._pending.append(job.if_out_of_memory)
            self._pending.sort(key=lambda job: self._order.index(job.name))
            return
        if status != Status.PASSED and not cause:
            cause = _last_words(output)
        path = running.folder / FIGURES
        figures = json.loads(path.read_bytes()) if path.exists() else {}
        self._record(job.name, Result(status, cause, running.seconds_to | {"end": running.seconds}, figures))

    def _record(self, name: str, result: Result) -> None:
        self._statuses[name] = result.status
        self.on_result(name, result)
