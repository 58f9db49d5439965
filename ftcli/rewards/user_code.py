"""Loading and calling the user's Python, in the processes that run rewards and tools."""

import hashlib
import importlib.util
import inspect
import os
import pickle
import signal
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ftcli.streams import outlive_readers

SNAPSHOTS = "environment snapshots"  # among a reward function's arguments, until they are restored
# They may lie in the user's folder, as in .venv.
_LIBRARIES = [Path(__file__).parent, Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))]


def load(name: str) -> Any:
    """What is named as file.py:name."""
    file, _, attribute = name.rpartition(":")
    return getattr(_module(file), attribute)


@cache
def _module(file: str) -> Any:
    """It has the same name in every process, so that its objects can be pickled."""
    sys.path.insert(0, str(Path(file).parent))  # for the modules beside it
    name = f"ftcli_user_{hashlib.sha256(os.fsencode(file)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def globals_beside(name: str) -> list[Any]:
    """The values at the top of the file in file.py:name."""
    return list(vars(_module(name.rpartition(":")[0])).values())


def call_with(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls it with those of the keyword arguments that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return function(**{key: value for key, value in arguments.items() if takes_all or key in parameters})


def shortened(text: str, max_characters: int) -> str:
    """Cuts a longer text to that many characters, and then marks the cut."""
    if len(text) <= max_characters:
        return text
    return f"{text[:max_characters]} [...]"


def described(error: BaseException, name: str) -> str:
    """Gives the exception's type, its place in the user's code, and the start of its text."""
    return f"raised {type(error).__name__}{place_of(error, name)}: {str(error)[:300]}"


def place_of(error: BaseException, name: str) -> str:
    """Gives " at file.py:line" for the last place in the file in `name`, or in a module beside it; or else nothing."""
    home = Path(name.rpartition(":")[0]).parent
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    own = [
        f" at {path.name}:{line}"
        for path, line in frames
        if home.is_absolute() and path.is_relative_to(home)
        if not any(path.is_relative_to(library) for library in _LIBRARIES)
    ]
    return own[-1] if own else ""


def leave_standard_streams() -> None:
    """From now on, what the user's code prints goes to stderr, and it reads nothing."""
    os.dup2(2, 1)
    outlive_readers()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def kill_group(leader: int) -> None:
    """Kills a process with whatever the user's code started in it, unless all of those have ended."""
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


class Snapshot(NamedTuple):
    """An environment as its rollout left it, for reward functions, which run in another process."""

    name: str  # file.py:Class
    kind: bytes  # its class
    attributes: dict[str, bytes]  # those that can be pickled

    @classmethod
    def of(cls, name: str, environment: Any) -> "Snapshot":
        attributes = {}
        for key, value in getattr(environment, "__dict__", {}).items():
            with suppress(Exception):  # such as a connection; pickling may fail in any way
                attributes[key] = pickle.dumps(value)
        return cls(name, pickle.dumps(type(environment)), attributes)

    def restored(self) -> Any:
        load(self.name)
        environment = object.__new__(pickle.loads(self.kind))
        for key, value in self.attributes.items():
            with suppress(Exception):
                vars(environment)[key] = pickle.loads(value)
        return environment
