"""Starts other programs so that neither they nor anything that they start outlives ftcli."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

LOOPBACK = "127.0.0.1"
_SET_PARENT_DEATH_SIGNAL = 1  # an operation of Linux's prctl
# The user's own settings for a server could send it to another host, or change what is checked. And a launcher's
# settings would make a program that uses torch take itself for one of our ranks.
_NOT_INHERITED = ("LLAMA_", "OLLAMA_", "VLLM_API_KEY", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def free_port() -> int:
    """Returns a port on loopback that nothing listens on."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def started(
    command: Sequence[str | Path], folder: Path, environment: Mapping[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Runs a program in `folder` during the block, and gives its process and the file that takes its output.

    The program is killed after the block, with whatever it has started.
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    log = folder / f"{time.monotonic_ns()}.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=inherited | dict(environment),
            start_new_session=True,
            preexec_fn=_ending_with_us(),
        )
    try:
        yield process, log
    finally:
        kill_group(process.pid)
        process.wait()


def kill_group(leader: int) -> None:
    """Kills a process group's leader and whatever it has started, unless all of those have ended."""
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def _ending_with_us() -> Callable[[], object] | None:
    """Returns a function that a child calls to be ended even if this process is killed. Only Linux has one."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM))
