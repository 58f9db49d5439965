"""Starting the ranks on one machine, and ending them together.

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

RENDEZVOUS = "FTCLI_RENDEZVOUS"
FOLLOWS = "FTCLI_FOLLOWS_STDIN"  # is set for a command that another has started, as a sweep does its trials
_FAILURE = "failure.json"
_STOPPED = {128 + signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGHUP}
_GRACE = {True: 30.0, False: 2.0}  # seconds for the rest to leave after one has stopped, or has failed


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
        return _verdict(statuses, failure, stop_requested())


def _wait(
    ranks: list[subprocess.Popen[bytes]], failure: Path, stop_requested: Callable[[], int | None]
) -> list[int | None]:
    deadline = float("inf")
    forwarded = False
    while True:
        statuses = [process.poll() for process in ranks]
        if None not in statuses or time.monotonic() > deadline:
            return statuses
        for status in filter(None, statuses):
            deadline = min(deadline, time.monotonic() + _GRACE[status in _STOPPED])
        if failure.exists():  # a rank that has failed may hang on its way out
            deadline = min(deadline, time.monotonic() + _GRACE[False])
        if not forwarded and (number := stop_requested()):
            forwarded = True
            for process in ranks:
                process.send_signal(number)
        time.sleep(0.05)


def _verdict(statuses: list[int | None], failure: Path, requested: int | None) -> int:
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
    raise (InputError if report["status"] == InputError.status else RunError)(report["message"])


def follow_launcher() -> None:
    """In a rank that `launch` started, or a sweep's trial: exit as soon as what started it is gone."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if RENDEZVOUS in os.environ or FOLLOWS in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def tell_launcher(error: FtcliError) -> bool:
    """Leaves a rank's failure for the launcher to report. False if there is none, or it cannot be told."""
    if RENDEZVOUS not in os.environ:
        return False
    rank = os.environ["RANK"]
    folder = Path(os.environ[RENDEZVOUS])
    own = rank != "0" and not isinstance(error, InputError | SharedError)
    try:
        report = {"status": error.status, "message": f"On rank {rank}: {error}" if own else str(error)}
        (folder / rank).write_text(json.dumps(report), encoding="utf-8")
        with suppress(FileExistsError):
            os.link(folder / rank, folder / _FAILURE)  # the first one wins
    except OSError:
        return False
    return True
