"""Runs other people's programs: a tool to its end, or a server on loopback for as long as it is needed."""

import json
import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.errors import RunError
from ftcli.http_client import WebError, fetch
from ftcli.processes import LOOPBACK, started

Command = Sequence[str | Path]
SKIP_CHECK = "To export without running it there, pass --no-check."
_PATIENCE = 3600  # seconds, for a large model to load or to answer on a CPU
_FULL_BELOW = 1 << 24  # free bytes


def run_tool(name: str, command: Command, folder: Path, fix: str, environment: Mapping[str, str] | None = None) -> str:
    """Runs a command in `folder` to its end, and returns what it printed. If it fails, raises with `fix`."""
    with started(command, folder, environment or {}) as (process, log):
        status = process.wait()
        if status:
            raise _failure(name, status, log, fix)
        return log.read_text(encoding="utf-8", errors="replace")


@dataclass(frozen=True)
class Server:
    """This is a server that is running on this machine's loopback."""

    name: str
    port: int

    def ask(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Posts `body` to `path`, or sends a GET if there is no body, and returns the JSON of the reply."""
        try:
            return json.loads(fetch(f"http://{LOOPBACK}:{self.port}{path}", body, silence=_PATIENCE))
        except WebError as error:
            raise RunError(error.message(f"{self.name}, asked about the export,", SKIP_CHECK)) from error


@contextmanager
def serving(
    server: Server, command: Command, health: str, folder: Path, environment: Mapping[str, str]
) -> Iterator[Server]:
    """Starts the server with `command`, waits until its path `health` answers, and ends it with the context."""
    with started(command, folder, environment) as (process, log):
        deadline = time.monotonic() + _PATIENCE
        while not _answers(server, health):
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure(server.name, process.returncode, log, f"A newer release may load it. {SKIP_CHECK}")
            time.sleep(0.1)
        yield server


def _answers(server: Server, path: str) -> bool:
    try:
        server.ask(path)
    except RunError:
        return False
    return True


def _failure(name: str, status: int | None, log: Path, fix: str) -> RunError:
    """Returns the error for a program that failed, with the likeliest cause from its status and its log."""
    if shutil.disk_usage(log.parent).free < _FULL_BELOW:
        return RunError(f"{name} failed, because the disk is full.\n  Free some space, or choose another --output.")
    if status == -signal.SIGKILL:
        return RunError(f"{name} was killed, probably for lack of memory.\n  {fix}")
    lines = [line.strip() for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    complaints = [line for line in lines if "error" in line.lower() or "failed" in line.lower()]
    is_python = any(line.startswith("Traceback") for line in lines)  # which gives the cause last, and C++ first
    if complaints and not is_python:
        cause = complaints[0]
    elif lines:
        cause = lines[-1]
    else:
        cause = "it printed nothing"
    return RunError(f"{name} failed: {cause[:300]}\n  {fix}")
