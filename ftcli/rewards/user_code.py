"""Loads and calls the user's Python, in the workers that run rewards and tools."""

import asyncio
import hashlib
import importlib.util
import inspect
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.errors import did_you_mean
from ftcli.worker import Host

# An error is never blamed on these, even where they lie in the user's folder, as in .venv.
_LIBRARIES = [Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))]


def load(name: str) -> Any:
    """Returns the object that is named as file.py:name. The file is run only once in a process."""
    file, _, attribute = name.rpartition(":")
    module = _module(file)
    if not hasattr(module, attribute):
        hint = did_you_mean(attribute, vars(module)) or ""
        raise AttributeError(f"{Path(file).name} defines no {attribute}. {hint}".rstrip())
    return getattr(module, attribute)


@cache
def _module(file: str) -> Any:
    """Imports a file as a module, whose name is the same in every process so that its objects can be pickled."""
    sys.path.insert(0, str(Path(file).parent))  # for the modules beside it
    name = f"ftcli_user_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def globals_beside(name: str) -> list[Any]:
    """Returns the values of all global variables of the file in file.py:name."""
    return list(vars(_module(name.rpartition(":")[0])).values())


def call_with(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a function with those of the keyword arguments that it accepts, and leaves out the rest."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})


def shortened(text: str, max_characters: int) -> str:
    """Cuts a longer text to that many characters, and then marks the cut."""
    if len(text) <= max_characters:
        return text
    return f"{text[:max_characters]} [...]"


class UserCodeHost(Host):
    """A worker's host that runs the user's code, and blames an exception on a line of it."""

    running = ""  # the file.py:name that is being run

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def awaited(self, value: Any) -> Any:
        """Returns the result of an awaitable, and any other value as it is."""
        if not inspect.isawaitable(value):
            return value
        task = asyncio.ensure_future(value, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()  # after an alarm, it would otherwise go on during the next call

    def place_of(self, error: BaseException) -> str:
        """Returns " at file.py:line" for the last place in the running file or a module beside it, or else ""."""
        home = Path(self.running.rpartition(":")[0]).parent
        if not home.is_absolute():
            return ""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            path = Path(frame.filename)
            if path.is_relative_to(home) and not any(map(path.is_relative_to, _LIBRARIES)):
                return f" at {path.name}:{frame.lineno}"
        return ""


class Snapshot(NamedTuple):
    """A copy of an environment's final state, for reward functions, which run in another process."""

    name: str  # file.py:Class
    pickled_class: bytes
    attributes: dict[str, bytes]  # those that can be pickled

    @classmethod
    def of(cls, name: str, environment: Any) -> "Snapshot":
        """Pickles an environment's attributes one by one, and leaves out any that cannot be pickled."""
        attributes = {}
        for key, value in getattr(environment, "__dict__", {}).items():
            with suppress(Exception):  # such as a connection; pickling may fail in any way
                attributes[key] = pickle.dumps(value)
        return cls(name, pickle.dumps(type(environment)), attributes)

    def restored(self) -> Any:
        """Rebuilds the environment without calling its `__init__`. An attribute that cannot be read is left out."""
        load(self.name)  # so that pickle finds its module
        environment = object.__new__(pickle.loads(self.pickled_class))
        for key, value in self.attributes.items():
            with suppress(Exception):
                vars(environment)[key] = pickle.loads(value)
        return environment
