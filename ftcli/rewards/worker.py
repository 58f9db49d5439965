"""The process that runs reward functions, so that one which hangs or crashes can be ended and named.

It reads pickled requests on stdin and answers on the stdout that it began with. It ends when stdin closes.
"""

import asyncio
import inspect
import os
import pickle
import queue
import sys
import threading
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ftcli.rewards.functions import BUILT_IN, Attempt
from ftcli.rewards.user_code import SNAPSHOTS, call_with, described, leave_standard_streams, load


def _answer(options: dict[str, Any], attempts: list[Attempt] | None, arguments: dict[str, Any], loop: Any) -> Any:
    """With no attempts, only loads the function."""
    if options["type"] != "python":
        return [BUILT_IN[options["type"]](options, attempt) for attempt in attempts or ()], {}
    function = load(options["function"])
    logged = defaultdict[str, list[float]](list)
    inspect.signature(function)  # which raises if it cannot be called
    if attempts is None:
        return [], {}

    def log_metric(name: str, value: float) -> None:
        logged[str(name)].append(float(value))

    arguments |= {"trainer_state": SimpleNamespace(**arguments["trainer_state"])}
    arguments |= {"log_metric": log_metric, "log_extra": lambda *_, **__: None}
    if snapshots := arguments.pop(SNAPSHOTS, None):
        arguments["environments"] = [snapshot.restored() for snapshot in snapshots]
    values = call_with(function, arguments)
    values = loop.run_until_complete(values) if inspect.isawaitable(values) else values
    if isinstance(values, str | dict) or not hasattr(values, "__iter__"):
        raise TypeError(f"it returned {type(values).__name__}, and not a list with a number for each completion")
    return [None if value is None else float(value) for value in values], {k: fmean(v) for k, v in logged.items()}


def main() -> None:
    """Answers the RewardPool's requests until it closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    requests = os.fdopen(os.dup(0), "rb")
    leave_standard_streams()
    waiting: queue.Queue[Any] = queue.Queue()

    def listen() -> None:
        try:
            while True:
                waiting.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    loop = asyncio.new_event_loop()
    while True:  # on the main thread, where math-verify's alarms work
        options, attempts, arguments = waiting.get()
        try:
            reply = _answer(options, attempts, arguments, loop)
        except BaseException as error:
            reply = described(error, options.get("function", ""))
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
