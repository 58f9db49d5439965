"""A function over a stream of tasks on every core, in order, holding only a few tasks at a time."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from ftcli.errors import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")
_function: Callable[[Any], Any]  # in a worker


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[Task], Result], tasks: Iterable[Task]) -> Generator[Result, None, None]:
    """Each task's result, in the tasks' order."""
    # A forked worker starts at once and shares the tokenizer's memory. Where that is not safe, one takes seconds.
    method, tasks_each = ("fork", 2) if sys.platform == "linux" else ("spawn", 32)
    tasks = iter(tasks)
    first = list(islice(tasks, cores() * tasks_each))
    count = len(first) // tasks_each
    if count < 2:
        yield from map(function, chain(first, tasks))
        return
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive the fork
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context(method), _start, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for task in chain(first, tasks):
            pending.append(pool.submit(_run, task))
            if len(pending) > 3 * count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        fix = "It probably ran out of memory. Look for very long rows, or use fewer cores, as with taskset."
        raise RunError(f"A process that was tokenising died.\n  {fix}") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    """Signals are the parent's to handle, and a worker ends when the parent does, however that ends."""
    global _function
    _function = function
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
