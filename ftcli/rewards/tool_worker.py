"""The processes that run tools and environments.

The worker loads the user's files, and then forks a child for each socket that it is sent. It runs nothing else of the
user's, so every child starts from the files as they were loaded. A child answers one request at a time on its socket,
and ends with that socket. A call that takes too long is interrupted by an alarm, so an environment survives it.

Each child leads a process group, which is killed after it. All of them end when the first socket closes.
"""

import asyncio
import gc
import inspect
import os
import random
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

from ftcli.rewards.blame import Blame, blame_for
from ftcli.rewards.functions import LARGEST_REWARD
from ftcli.rewards.user_code import (
    Snapshot,
    call_with,
    described,
    globals_beside,
    kill_group,
    leave_standard_streams,
    load,
    place_of,
    shortened,
)

_NOT_TOOLS = ("reset", "get_reward", "get_user_reply")


class _TooSlow(BaseException):
    """Not an Exception, so that the tool does not catch it."""


class _Host:
    """Its public methods are the requests."""

    def __init__(self, tools: list[str], environment: str | None) -> None:
        self.blamed = environment or tools[0]  # the file.py:name in whose folder an error's place is looked for
        self._tools = {name.rpartition(":")[2]: name for name in tools}
        self._name = environment
        self._factory = load(environment) if environment else None

    @cached_property
    def _instance(self) -> Any:
        return self._factory() if self._factory else None

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def _awaited(self, value: Any) -> Any:
        if not inspect.isawaitable(value):
            return value
        task = asyncio.ensure_future(value, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()

    def describe(self) -> tuple[list[dict[str, Any]], list[str]]:
        """The tools' schemas, and which of the other methods the environment has."""
        from transformers.utils.chat_template_utils import get_json_schema

        kind = self._factory if inspect.isclass(self._factory) else type(self._instance)
        public = [(name, one) for name, one in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"]
        plain = [(name, load(location)) for name, location in self._tools.items()]
        schemas = []
        for name, function in [*plain, *(pair for pair in public if pair[0] not in _NOT_TOOLS)]:
            schemas.append(get_json_schema(function))
            schemas[-1]["function"]["name"] = name
        return schemas, [name for name in _NOT_TOOLS if hasattr(kind, name)]

    def reset(self, row: dict[str, Any], seed: int, max_characters: int) -> str | None:
        """A group's rollouts have one seed, so an environment that draws its task gives them all the same."""
        instance = self._instance
        attributes = [*vars(type(instance)).values(), *getattr(instance, "__dict__", {}).values()]
        _seed_generators(seed, [*globals_beside(self._name or ""), *attributes])
        return _text_or_none(self._awaited(call_with(instance.reset, row)), max_characters)

    def call(
        self, name: str, arguments: dict[str, Any], seed: int, max_characters: int
    ) -> tuple[str, tuple[Blame, str] | None]:
        """Returns the text for the model and, if the tool raised, who is to blame and a description for the user."""
        if name in self._tools:
            self.blamed = self._tools[name]
            function = load(self.blamed)
            _seed_generators(seed, globals_beside(self.blamed))
        else:
            function = getattr(self._instance, name)
        try:
            return _text(self._awaited(function(**arguments)), max_characters), None
        except (Exception, SystemExit) as error:
            failure = blame_for(error, function, arguments), _text(described(error, self.blamed), max_characters)
            return _text(f"{type(error).__name__}: {error}", max_characters), failure

    def get_user_reply(self, text: str, max_characters: int) -> str | None:
        return _text_or_none(self._awaited(self._instance.get_user_reply(text)), max_characters)

    def get_reward(self) -> float | None:
        reward = self._awaited(self._instance.get_reward())
        if reward is not None and not abs(reward) <= LARGEST_REWARD:
            raise ValueError(f"it returned {reward}, and not a finite number up to {LARGEST_REWARD:g}")
        return None if reward is None else float(reward)

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._name or "", self._instance)

    def close(self) -> None:
        """Frees the environment, so that its `__del__` runs and its temporary files are removed."""
        vars(self).pop("_instance", None)
        gc.collect()


def _seed_generators(seed: int, values: list[Any]) -> None:
    """The global ones, and those among the values, which every process would otherwise have in the same state."""
    numpy = sys.modules.get("numpy")
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)
    for place, value in enumerate(values, 1):
        own = (seed + place) % 2**32
        if isinstance(value, random.Random) or (numpy and isinstance(value, numpy.random.RandomState)):
            value.seed(own)
        elif numpy and isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(own).state


def _text(value: Any, max_characters: int) -> str:
    """A list of text parts is their text."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and one.get("type") == "text" for one in value):
        value = "".join(part["text"] for part in value)
    return shortened(str(value), max_characters).encode(errors="replace").decode()


def _text_or_none(value: Any, max_characters: int) -> str | None:
    return None if value is None else _text(value, max_characters)


def _serve(connection: Connection, host: _Host) -> None:
    """Each answer is a kind and a value: done and the result, slow and the place, or raised and a description."""

    def interrupt(*_: object) -> None:
        raise _TooSlow

    while True:
        method, arguments, seconds = connection.recv()
        signal.signal(signal.SIGALRM, interrupt)
        try:
            answer = "done", _within(seconds, partial(getattr(host, method), *arguments))
        except _TooSlow as error:
            answer = "slow", place_of(error, host.blamed)
        except BaseException as error:
            answer = "raised", described(error, host.blamed)
        sys.stdout.flush()
        connection.send(answer)


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _end_finished(children: set[int]) -> None:
    """Waits for the children that have exited, and kills what they started."""
    while children:
        pid, _ = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if pid in children:
            children.remove(pid)
            kill_group(pid)


def main() -> None:
    """Its stdin is a socket. It answers the first message with why the files cannot be loaded, or with None."""
    parent = socket.socket(fileno=os.dup(0))
    first = Connection(os.dup(0))
    leave_standard_streams()
    tools, environment = first.recv()
    for name in filter(None, [*tools, environment]):
        try:
            load(name)
        except BaseException as error:
            first.send(f"{os.path.basename(name)} {described(error, name)}")
            return
    first.send(None)
    first.close()
    gc.freeze()  # a child's collector would otherwise visit, and so copy, every object that is loaded
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the children are waited for here, whatever the user's file has set
    children: set[int] = set()
    with suppress(OSError):
        while descriptors := socket.recv_fds(parent, 1, 1)[1]:
            _end_finished(children)
            pid = os.fork()
            if not pid:
                try:
                    os.setpgid(0, 0)
                    parent.close()
                    os.set_inheritable(descriptors[0], False)
                    (connection := Connection(descriptors[0])).send(os.getpid())
                    _serve(connection, _Host(tools, environment))
                finally:
                    os._exit(0)
            children.add(pid)
            os.close(descriptors[0])
    for pid in (*children, os.getpid()):
        kill_group(pid)


if __name__ == "__main__":
    main()
