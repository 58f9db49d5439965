"""An agent's tools and environment, as the training process sees them: each request gives a Future.

A rollout with an environment has a process of its own from its reset to its end. Plain tools borrow one for each call.
Processes are used again, so an environment is constructed once and reset often.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ftcli.data.encode.call_syntax import Calls
from ftcli.errors import InputError, RunError, listing
from ftcli.recipe.trainers import AgentOptions
from ftcli.rewards.user_code import Snapshot
from ftcli.sampling.episodes import AT_ONCE

SETUP_SECONDS = 600.0  # for all but a tool's call: loading, a reset, the user's reply and the reward
GRACE = 2.0  # seconds after its alarm, before a process is killed


class Description(NamedTuple):
    """What the user's files hold."""

    schemas: list[dict[str, Any]]
    reward_name: str | None  # if the environment gives one
    answers_as_user: bool


class Result(NamedTuple):
    """What goes back to the model."""

    text: str
    has_failed: bool = False

    @classmethod
    def error(cls, text: str) -> "Result":
        return cls(str({"error": text}), has_failed=True)


class Outcome(NamedTuple):
    """What an environment says at the end of a rollout."""

    reward: float | None = None
    snapshot: Snapshot | None = None


class _Process:
    """One child of the worker."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.pid = connection.recv()

    @property
    def is_alive(self) -> bool:
        return not self.connection.closed

    def ask(self, method: str, arguments: tuple[Any, ...], seconds: float) -> tuple[str, Any]:
        """The worker's answer. Without one it is `slow` or `crashed`, and the process is gone."""
        try:
            self.connection.send((method, arguments, seconds))
            if self.connection.poll(seconds + GRACE):
                answer: tuple[str, Any] = self.connection.recv()
                return answer
            os.kill(self.pid, signal.SIGKILL)
            kind = "slow"
        except (EOFError, OSError):
            kind = "crashed"
        self.connection.close()
        return kind, None


class Toolbox:
    """Runs the user's tools and environment outside this process, many at once."""

    def __init__(self, options: AgentOptions) -> None:
        with suppress(ValueError, OSError):  # each process takes a socket, and the usual limit is only 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.options = options
        self.threads = ThreadPoolExecutor(AT_ONCE)  # which only wait
        self._idle: list[_Process] = []
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair()
        with theirs:  # in a session of its own, so that Ctrl-C lets the step finish
            command = [sys.executable, "-P", "-m", "ftcli.rewards.tool_worker"]
            self._worker = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)

    def __enter__(self) -> "Toolbox":
        with Connection(os.dup(self._socket.fileno())) as first:
            fault = "they ended their process, or hung."
            with suppress(EOFError, OSError):
                first.send((self.options.tools, self.options.environment))
                fault = first.recv() if first.poll(SETUP_SECONDS) else fault
        if fault:
            self.__exit__()
            raise InputError(f"The tools cannot be loaded: {fault}\n  Correct the file, or the name.")
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), self._worker, self._socket:
            os.killpg(self._worker.pid, signal.SIGKILL)  # with whatever the user's code started
        self.threads.shutdown(cancel_futures=True)

    def describe(self) -> Description:
        """It raises an InputError unless every tool has a schema, and a name of its own."""
        process = self.take()
        kind, answer = process.ask("describe", (), SETUP_SECONDS)
        if kind != "done":
            fix = "Give each tool type hints, and a docstring with an Args: section. Begin other methods with _."
            raise InputError(f"A tool has no schema: making it {answer or 'failed.'}\n  {fix}")
        self.put_back(process)
        schemas, methods = answer
        names = [schema["function"]["name"] for schema in schemas]
        listed = [tool.rpartition(":")[2] for tool in self.options.tools]
        if twice := sorted({name for name in names if max(names.count(name), listed.count(name)) > 1}):
            raise InputError(f"trainer.tools: two tools are named {listing(twice)}.\n  Rename one.")
        environment = (self.options.environment or "").rpartition(":")[2]
        if environment and "reset" not in methods:
            raise InputError(f"trainer.environment: {environment} has no reset.\n  Add def reset(self, **row).")
        return Description(schemas, environment if "get_reward" in methods else None, "get_user_reply" in methods)

    def take(self) -> _Process:
        """An idle process, or else a new one."""
        try:
            with self._lock:
                if self._idle:
                    return self._idle.pop()
                ours, theirs = socket.socketpair()
                with theirs:
                    socket.send_fds(self._socket, [b"+"], [theirs.fileno()])
            return _Process(Connection(ours.detach()))
        except (EOFError, OSError) as error:
            fix = "Raise the limits on open files and processes, as ulimit shows them."
            raise RunError(f"No process can be started for a tool ({error!r}).\n  {fix}") from error

    def put_back(self, process: _Process) -> None:
        if process.is_alive:
            with self._lock:
                self._idle.append(process)


class Session:
    """One rollout's use of the Toolbox. It makes one request at a time."""

    def __init__(self, toolbox: Toolbox, source: str) -> None:
        self._toolbox = toolbox
        self._source = source
        self._process: _Process | None = None  # which holds its environment

    @property
    def is_lost(self) -> bool:
        """Whether its environment's process has crashed, or has had to be killed."""
        return self._process is not None and not self._process.is_alive

    def reset(self, row: dict[str, Any], seed: int) -> Future[str | None]:
        """Gives what the environment adds to the prompt."""
        return self._toolbox.threads.submit(self._ask, "reset", row, seed)

    def call(self, calls: Calls, known: list[str]) -> Future[list[Result]]:
        """In their order, since one may depend on what the last did."""
        return self._toolbox.threads.submit(lambda: [self._call(name, given, known) for name, given in calls])

    def reply(self, text: str) -> Future[str | None]:
        """Gives what the environment says as the user; None ends the rollout."""
        return self._toolbox.threads.submit(self._ask, "get_user_reply", text)

    def finish(self, with_reward: bool, with_snapshot: bool) -> Future[Outcome]:
        """The environment is then free for another rollout."""

        def outcome() -> Outcome:
            reward = self._ask("get_reward") if with_reward else None
            snapshot = self._ask("snapshot") if with_snapshot else None
            self.close()
            return Outcome(reward, snapshot)

        return self._toolbox.threads.submit(outcome)

    def close(self) -> None:
        if self._process:
            self._toolbox.put_back(self._process)
        self._process = None

    def _ask(self, method: str, *arguments: Any) -> Any:
        """What the model does not call must work. So a failure here ends the run."""
        self._process = self._process or self._toolbox.take()
        kind, answer = self._process.ask(method, arguments, SETUP_SECONDS)
        if kind == "done":
            return answer
        silent = f"gave no answer in {SETUP_SECONDS:g} seconds." if kind == "slow" else "ended its process."
        cause = f"On {self._source}, the environment's {method} {answer or silent}"
        raise RunError(f"{cause}\n  Correct it; `ftcli preprocess` tries it on some rows.")

    def _call(self, name: str, arguments: dict[str, Any], known: list[str]) -> Result:
        if name not in known:
            return Result.error(f"There is no tool {name}. The tools are {', '.join(known)}.")
        if self.is_lost:
            return Result.error("The environment has ended.")
        seconds = self._toolbox.options.timeout
        process = self._process or self._toolbox.take()
        kind, answer = process.ask("call", (name, arguments), seconds)
        if process is not self._process:
            self._toolbox.put_back(process)
        if kind == "done":
            text, has_failed = answer
            return Result.error(text) if has_failed else Result(text)
        return Result.error(f"No result within {seconds:g} seconds." if kind == "slow" else "The tool crashed.")
