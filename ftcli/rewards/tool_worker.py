"""The processes that run tools and environments.

This one loads the user's files, and then forks a child for each socket that it is sent. A child answers one request at
a time on its socket, and holds one instance of the environment. A call that takes too long is interrupted by an alarm,
so the instance survives it. All of them end when the first socket closes.
"""

import asyncio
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

from ftcli.rewards.functions import LARGEST_REWARD
from ftcli.rewards.user_code import Snapshot, call_with, described, globals_beside, leave_standard_streams, load

_NOT_TOOLS = ("reset", "get_reward", "get_user_reply")


class _TooSlow(BaseException):
    """Not an Exception, so that the tool does not catch it."""


class _Host:
    """Its public methods are the requests."""

    def __init__(self, tools: list[str], environment: str | None) -> None:
        self._tools = {name.rpartition(":")[2]: load(name) for name in tools}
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
        schemas = []
        for name, function in [*self._tools.items(), *(pair for pair in public if pair[0] not in _NOT_TOOLS)]:
            schemas.append(get_json_schema(function))
            schemas[-1]["function"]["name"] = name
        return schemas, [name for name in _NOT_TOOLS if hasattr(kind, name)]

    def reset(self, row: dict[str, Any], seed: int) -> str | None:
        """A group's rollouts have one seed, so an environment that draws its task gives them all the same."""
        instance = self._instance
        _seed_generators(seed, globals_beside(self._name or ""))
        return _text_or_none(self._awaited(call_with(instance.reset, row)))

    def call(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result, and whether that is an error."""
        function = self._tools[name] if name in self._tools else getattr(self._instance, name)
        try:
            return _text(self._awaited(function(**arguments))), False
        except (Exception, SystemExit) as error:
            return _text(f"{type(error).__name__}: {error}"), True

    def get_user_reply(self, text: str) -> str | None:
        return _text_or_none(self._awaited(self._instance.get_user_reply(text)))

    def get_reward(self) -> float | None:
        reward = self._awaited(self._instance.get_reward())
        if reward is not None and not abs(reward) <= LARGEST_REWARD:
            raise ValueError(f"it returned {reward}, and not a finite number up to {LARGEST_REWARD:g}")
        return None if reward is None else float(reward)

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._name or "", self._instance)


def _seed_generators(seed: int, values: list[Any]) -> None:
    """The global ones, and those among the values, which every process would otherwise have in the same state."""
    numpy = sys.modules.get("numpy")
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed)
    for place, value in enumerate(values, 1):
        own = (seed + place) % 2**32
        if isinstance(value, random.Random) or (numpy and isinstance(value, numpy.random.RandomState)):
            value.seed(own)
        elif numpy and isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(own).state


def _text(value: Any) -> str:
    """A list of text parts is their text."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and one.get("type") == "text" for one in value):
        value = "".join(part["text"] for part in value)
    return str(value).encode(errors="replace").decode()


def _text_or_none(value: Any) -> str | None:
    return None if value is None else _text(value)


def _serve(connection: Connection, host: _Host, blamed: str) -> None:
    """Each answer is a kind, which is done, slow or raised, and a value."""

    def interrupt(*_: object) -> None:
        raise _TooSlow

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while True:
        method, arguments, seconds = connection.recv()
        signal.signal(signal.SIGALRM, interrupt)
        try:
            answer = "done", _within(seconds, partial(getattr(host, method), *arguments))
        except _TooSlow:
            answer = "slow", None
        except BaseException as error:
            answer = "raised", described(error, blamed)
        sys.stdout.flush()
        connection.send(answer)


def _within(seconds: float, work: Callable[[], Any]) -> Any:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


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
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left to be waited for
    with suppress(OSError):
        while descriptors := socket.recv_fds(parent, 1, 1)[1]:
            if not os.fork():
                try:
                    parent.close()
                    os.set_inheritable(descriptors[0], False)
                    (connection := Connection(descriptors[0])).send(os.getpid())
                    _serve(connection, _Host(tools, environment), environment or tools[0])
                finally:
                    os._exit(0)
            os.close(descriptors[0])
    os.killpg(os.getpid(), signal.SIGKILL)  # the group that this process leads: its children, and what they started


if __name__ == "__main__":
    main()
