"""The process that runs reward functions, so that one which hangs or crashes can be ended and named.

It reads pickled requests on stdin and answers on the stdout that it began with. It ends when stdin closes.
"""

import asyncio
import importlib.util
import inspect
import os
import pickle
import queue
import sys
import sysconfig
import threading
import traceback
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ftcli.rewards.functions import BUILT_IN, Attempt
from ftcli.streams import outlive_readers

# They may lie in the user's folder, as in .venv.
_LIBRARIES = [Path(__file__).parent, Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))]


@cache
def _module(file: str) -> Any:
    sys.path.insert(0, str(Path(file).parent))  # for the modules beside it
    spec = importlib.util.spec_from_file_location(f"ftcli_reward_{len(sys.path)}", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _answer(options: dict[str, Any], attempts: list[Attempt] | None, arguments: dict[str, Any], loop: Any) -> Any:
    """With no attempts, only loads the function."""
    if options["type"] != "python":
        return [BUILT_IN[options["type"]](options, attempt) for attempt in attempts or ()], {}
    file, _, name = options["function"].rpartition(":")
    function = getattr(_module(file), name)
    logged = defaultdict[str, list[float]](list)
    parameters = inspect.signature(function).parameters
    if attempts is None:
        return [], {}

    def log_metric(name: str, value: float) -> None:
        logged[str(name)].append(float(value))

    arguments |= {"trainer_state": SimpleNamespace(**arguments["trainer_state"])}
    arguments |= {"log_metric": log_metric, "log_extra": lambda *_, **__: None}
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    values = function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})
    values = loop.run_until_complete(values) if inspect.isawaitable(values) else values
    if isinstance(values, str | dict) or not hasattr(values, "__iter__"):
        raise TypeError(f"it returned {type(values).__name__}, and not a list with a number for each completion")
    return [None if value is None else float(value) for value in values], {k: fmean(v) for k, v in logged.items()}


def _described(error: BaseException, options: dict[str, Any]) -> str:
    """With the last place in the user's own code: the function's file, or a module beside it."""
    home = Path(options.get("function", "/").rpartition(":")[0]).parent
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [
        f" at {path.name}:{line}"
        for path, line in frames
        if home.is_absolute() and path.is_relative_to(home)
        if not any(path.is_relative_to(library) for library in _LIBRARIES)
    ]
    return f"raised {type(error).__name__}{own[-1] if own else ''}: {str(error)[:300]}"


def main() -> None:
    """Answers the RewardPool's requests until it closes the pipe."""
    replies = os.fdopen(os.dup(1), "wb")
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(2, 1)  # what the user's code prints
    outlive_readers()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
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
            reply = _described(error, options)
        sys.stdout.flush()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
