"""Ends a rank when another has died or been cut off. A collective would wait for hours, and not say why.

Each rank counts up a number in the launcher's store, and reads everyone's. That may block, so a second thread keeps
the time. It counts its own ticks, not the clock's, so a job that was suspended as a whole goes on.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch.distributed as dist

from ftcli.errors import InputError, RunError, listing

VARIABLE = "FTCLI_SILENCE_SECONDS"
RESUME = "Mend the machine or the network, and run the same command to resume."
_SILENCE_SECONDS = 120
_TICKS = 20  # in that time


@contextmanager
def heartbeat(store: dist.Store, rank: int, size: int) -> Iterator[None]:
    """Within it, the process exits with a message once any rank has been silent for too long."""
    limit = os.environ.get(VARIABLE, str(_SILENCE_SECONDS))
    if not limit.isdecimal() or not int(limit):
        raise InputError(f"{VARIABLE}: {limit} is not a number of seconds.\n  Write one, such as 300.")
    tick = int(limit) / _TICKS
    keys = [f"heartbeat/{other}" for other in range(size)]
    silent_ticks = [0] * size
    stop = threading.Event()
    own = cast(Any, store).clone()  # a connection of its own, since the other is held while a group is made
    own.add(keys[rank], 1)

    def beat() -> None:
        before = [b""] * size
        with suppress(RuntimeError):  # the store is gone, so from now on every rank is silent
            while not stop.wait(tick):
                own.add(keys[rank], 1)
                now = own.multi_get(keys)
                for other in (other for other in range(size) if now[other] != before[other]):
                    silent_ticks[other] = 0
                before = now

    def watch() -> None:
        while not stop.wait(tick):
            for other in range(size):
                silent_ticks[other] += 1
            if max(silent_ticks) > _TICKS:
                _exit(rank, [other for other in range(size) if silent_ticks[other] > _TICKS // 2], limit)

    threads = [threading.Thread(target=work, daemon=True) for work in (beat, watch)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        threads[0].join(1)  # Python may crash if it exits while a thread is within the store


def _exit(rank: int, silent: list[int], seconds: str) -> None:
    """The main thread is in a collective, where no exception can reach it."""
    ranks = f"rank{'s' * (len(silent) > 1)} {listing(list(map(str, silent)))}"
    who = "the first machine" if rank in silent else ranks
    with suppress(OSError):
        sys.stderr.write(f"error: On rank {rank}: nothing was heard from {who} for {seconds} seconds.\n  {RESUME}\n")
        sys.stderr.flush()
    os._exit(RunError.status)
