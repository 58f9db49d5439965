"""Starts the ranks on one machine, and ends them together.

The ranks meet through a file, so no port is open to the network. The first to fail leaves its message in the same
folder, for the launcher to report once. Each rank holds a pipe from the launcher and exits when that closes, so none
outlives the command even if the launcher is killed.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ftcli.data.workers import cores
from ftcli.errors import FtcliError, InputError, RunError, SharedError

RENDEZVOUS = "FTCLI_RENDEZVOUS"  # names the folder through which the ranks meet
_FAILURE = "failure.json"
_STOPPED = {128 + signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGHUP}
# How long the other ranks get to leave. After a stop, they may still be writing a checkpoint.
_SECONDS_AFTER_A_STOP = 30.0
_SECONDS_AFTER_A_FAILURE = 2.0


def train_command(
    arguments: Sequence[str],
    *,
    overwrite: bool = False,
    resume_from: str | os.PathLike[str] | None = None,
    as_json: bool = True,
    debug: bool = False,
) -> list[str]:
    """Returns the command line of `ftcli train` in this interpreter. `arguments` are a recipe and its overrides."""
    flags = {"--overwrite": overwrite, f"--resume-from={resume_from}": resume_from, "--json": as_json, "--debug": debug}
    given = [flag for flag, value in flags.items() if value]
    # -P keeps a module in the working folder from taking a library's place.
    return [sys.executable, "-P", "-m", "ftcli", "train", *given, "--", *arguments]


def launch(command: Sequence[str], count: int, stop_requested: Callable[[], int | None]) -> int:
    """Runs `command` on `count` ranks and returns their exit status, or raises the first failure."""
    with tempfile.TemporaryDirectory(prefix="ftcli-") as folder:
        shared = {"OMP_NUM_THREADS": str(max(1, cores() // count)), **os.environ}
        shared |= {RENDEZVOUS: folder, "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        ranks: list[subprocess.Popen[bytes]] = []
        failure = Path(folder) / _FAILURE
        try:
            for rank in map(str, range(count)):
                environment = shared | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE))
            statuses = _wait(ranks, failure, stop_requested)
        finally:
            for process in ranks:
                with process:
                    process.kill()
        return _exit_status(statuses, failure, stop_requested())


def _wait(
    ranks: list[subprocess.Popen[bytes]], failure: Path, stop_requested: Callable[[], int | None]
) -> list[int | None]:
    """Returns the ranks' exit statuses once all have ended, or the rest have had their time. Those have None."""
    deadline = float("inf")
    forwarded = False
    while True:
        statuses = [process.poll() for process in ranks]
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        for status in filter(None, statuses):
            grace = _SECONDS_AFTER_A_STOP if status in _STOPPED else _SECONDS_AFTER_A_FAILURE
            deadline = min(deadline, time.monotonic() + grace)
        if failure.exists():  # a rank that has failed may hang on its way out
            deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
        number = stop_requested()
        if number and not forwarded:
            forwarded = True
            for process in ranks:
                process.send_signal(number)
        time.sleep(0.05)


def _exit_status(statuses: list[int | None], failure: Path, requested: int | None) -> int:
    """Returns the command's exit status after a finish or a stop, and otherwise raises the cause of the failure."""
    if all(status == 0 for status in statuses):
        return 0
    # A rank that dies or is stopped takes the others with it; their complaints about that are not the cause.
    for rank, status in enumerate(statuses):
        if status in _STOPPED or (requested and status == -requested):
            return 128 + requested if requested else status or 1
        if status is not None and status < 0 and (status == -signal.SIGKILL or not failure.exists()):
            fix = "If nobody did that, it probably ran out of memory. Run the same command to resume."
            raise RunError(f"Rank {rank} was ended by {signal.Signals(-status).name}.\n  {fix}")
    if not failure.exists():
        raise RunError(f"The ranks exited with {statuses}.\n  Run with --debug to see why.")
    report = json.loads(failure.read_text(encoding="utf-8"))
    if report["status"] == InputError.status:
        raise InputError(report["message"])
    raise RunError(report["message"])


def follow_launcher() -> None:
    """Makes a rank that `launch` started exit as soon as the launcher is gone."""

    def watch() -> None:
        os.read(0, 1)  # nothing is ever sent, so this returns when the pipe closes
        os._exit(1)

    if RENDEZVOUS in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def tell_launcher(error: FtcliError) -> bool:
    """Leaves a rank's failure for the launcher to report. Returns False if there is no launcher, or that fails."""
    if RENDEZVOUS not in os.environ:
        return False
    rank = os.environ["RANK"]
    folder = Path(os.environ[RENDEZVOUS])
    message = str(error)
    if rank != "0" and not isinstance(error, InputError | SharedError):  # those are the same on every rank
        message = f"On rank {rank}: {message}"
    try:
        report = {"status": error.status, "message": message}
        (folder / rank).write_text(json.dumps(report), encoding="utf-8")
        with suppress(FileExistsError):
            os.link(folder / rank, folder / _FAILURE)  # atomic, so the first failure wins
    except OSError:
        return False
    return True
