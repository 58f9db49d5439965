"""Runs tokenising in other processes: several that share a source's blocks, or one that keeps ahead of a stream."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from ftcli.errors import FtcliError, RunError, first_line

Work = TypeVar("Work")
Result = TypeVar("Result")
_DIED = "A process that was tokenising died.\n  It probably ran out of memory. Look for very long rows"
_function: Callable[[Any], Any]  # in a worker


def cores() -> int:
    """Returns how many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_parallel(function: Callable[[Work], Result], tasks: Iterable[Work]) -> Generator[Result, None, None]:
    """Yields `function(task)` for each task, in order. The work is shared among processes if there is enough."""
    tasks_each = 2 if _can_fork() else 32  # the least that repays the start of a process
    tasks = iter(tasks)
    first = list(islice(tasks, cores() * tasks_each))
    count = len(first) // tasks_each
    if count < 2:
        yield from map(function, chain(first, tasks))
        return
    pool = ProcessPoolExecutor(count, _context(), _start, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for task in chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) > 3 * count:  # which bounds the memory that tasks and results take
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        raise RunError(f"{_DIED}, or use fewer cores, as with taskset.") from error
    finally:
        pool.shutdown(cancel_futures=True)


class Prefetcher(Generic[Result]):
    """Runs a generator in another process, which makes each item while the one before is in use."""

    def __init__(self, generate: Callable[[], Iterator[Result]]) -> None:
        self._items, sender = _context().Pipe(duplex=False)
        self._process = _context().Process(target=_send, args=(generate, sender), daemon=True)
        with sender:
            self._process.start()

    def take(self) -> Result:
        """Returns the generator's next item, waiting for it if need be. It raises the generator's failure."""
        try:
            item: Result | FtcliError = self._items.recv()
        except (EOFError, OSError) as error:
            raise RunError(f"{_DIED}.") from error
        if isinstance(item, FtcliError):
            raise item
        return item

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._items.close()


def _send(generate: Callable[[], Iterator[Any]], sender: Connection) -> None:
    _follow_parent()
    try:
        for item in generate():
            sender.send(item)
    except FtcliError as error:
        sender.send(error)
    except Exception as error:  # a library's, which may not pass between processes
        sender.send(RunError(f"Reading the data failed: {first_line(error)}.\n  Run the same command to resume."))


def _can_fork() -> bool:
    """Returns whether forking is safe here.

    A forked worker starts at once and shares the tokenizer's memory. A spawned worker takes seconds.
    """
    return sys.platform == "linux"


def _context() -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive the fork
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    return multiprocessing.get_context("fork" if _can_fork() else "spawn")


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    _follow_parent()


def _follow_parent() -> None:
    """Leaves signals to the parent process, and makes this worker end when the parent does, however it ends."""
    gc.freeze()  # collecting would write to, and so copy, all that was inherited
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def _run(task: Any) -> Any:
    return _function(task)
