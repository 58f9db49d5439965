"""An agent's tools and environment, as the training process sees them: each request gives a Future.

No process is used twice. An environment has a process from its rollout's start to its end, and each call of a plain
tool has another. So nothing that a rollout leaves in memory reaches another rollout.
"""

import json
import os
import resource
import socket
import subprocess
import sys
import threading
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ftcli.data.encode.replies.argument_types import Calls
from ftcli.errors import InputError, RunError, listing
from ftcli.generation.episodes import AT_ONCE
from ftcli.recipe.trainers import AgentOptions
from ftcli.rewards.blame import Blame
from ftcli.rewards.user_code import Snapshot, kill_group, shortened

SETUP_SECONDS = 600.0  # for all but a tool's call: loading, a reset, the user's reply and the reward
GRACE = 2.0  # seconds after its alarm, before a process is killed
_QUOTED_ARGUMENTS = 100  # characters, in a message


class Description(NamedTuple):
    """What the user's files hold."""

    schemas: list[dict[str, Any]]
    reward_name: str | None  # if the environment gives one
    answers_as_user: bool


class Failure(NamedTuple):
    """Why a call failed, for the user."""

    blame: Blame
    description: str


class Attempt(NamedTuple):
    """A call that was passed to a tool."""

    tool: str
    failure: Failure | None


class Result(NamedTuple):
    """What goes back to the model."""

    text: str
    has_failed: bool = False
    attempt: Attempt | None = None  # None if the call reached no tool

    @classmethod
    def error(cls, text: str, attempt: Attempt | None = None) -> "Result":
        return cls(str({"error": text}), has_failed=True, attempt=attempt)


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
            kill_group(self.pid)
            kind = "slow"
        except (EOFError, OSError):
            kind = "crashed"
        self.connection.close()
        return kind, None

    def close(self) -> None:
        """Has the process exit."""
        self.connection.close()


class Toolbox:
    """Runs the user's tools and environment outside this process, many at once."""

    def __init__(self, options: AgentOptions, max_characters: int = sys.maxsize) -> None:
        """The processes cut any text that is longer than `max_characters`."""
        with suppress(ValueError, OSError):  # each process takes a socket, and the usual limit is only 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.options = options
        self.max_characters = max_characters
        self.plain_tools = [tool.rpartition(":")[2] for tool in options.tools]
        self.threads = ThreadPoolExecutor(AT_ONCE)  # which only wait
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
        with self._worker, self._socket:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._socket.shutdown(socket.SHUT_RDWR)  # at which the worker kills its children
                self._worker.wait(GRACE)
            kill_group(self._worker.pid)  # in case it hangs in the user's file
        self.threads.shutdown(cancel_futures=True)

    def describe(self) -> Description:
        """It raises an InputError unless every tool has a schema, and a name of its own."""
        process = self.fork()
        kind, answer = process.ask("describe", (), SETUP_SECONDS)
        process.close()
        if kind != "done":
            fix = "Give each tool type hints, and a docstring with an Args: section. Begin other methods with _."
            cause = answer if kind == "raised" else "failed."
            raise InputError(f"A tool has no schema: making it {cause}\n  {fix}")
        schemas, methods = answer
        names = [schema["function"]["name"] for schema in schemas]
        listed = self.plain_tools
        if twice := sorted({name for name in names if max(names.count(name), listed.count(name)) > 1}):
            raise InputError(f"trainer.tools: two tools are named {listing(twice)}.\n  Rename one.")
        environment = (self.options.environment or "").rpartition(":")[2]
        if environment and "reset" not in methods:
            raise InputError(f"trainer.environment: {environment} has no reset.\n  Add def reset(self, **row).")
        return Description(schemas, environment if "get_reward" in methods else None, "get_user_reply" in methods)

    def fork(self) -> _Process:
        """Starts a process that has the user's files as they were loaded."""
        try:
            with self._lock:
                ours, theirs = socket.socketpair()
                with theirs:
                    socket.send_fds(self._socket, [b"+"], [theirs.fileno()])
            return _Process(Connection(ours.detach()))
        except (EOFError, OSError) as error:
            fix = "Raise the limits on open files and processes, as ulimit shows them."
            raise RunError(f"No process can be started for a tool ({error!r}).\n  {fix}") from error


class Session:
    """One rollout's use of the Toolbox. It makes one request at a time."""

    def __init__(self, toolbox: Toolbox, source: str) -> None:
        self.max_characters = toolbox.max_characters  # a rollout lowers it, once it knows how much room it has
        self._toolbox = toolbox
        self._source = source
        self._process: _Process | None = None  # which holds its environment

    @property
    def is_lost(self) -> bool:
        """Whether its environment's process has crashed, or has had to be killed."""
        return self._process is not None and not self._process.is_alive

    def reset(self, row: dict[str, Any], seed: int) -> Future[str | None]:
        """Gives what the environment adds to the prompt."""
        return self._toolbox.threads.submit(self._ask, "reset", row, seed, self.max_characters)

    def call(self, calls: Calls, known: list[str], seed: tuple[int, ...]) -> Future[list[Result]]:
        """Runs a turn's calls in their order, since a call may depend on what the last did. `seed` is the turn's."""

        def results() -> list[Result]:
            return [self._call(*call, known, seed_of((*seed, index))) for index, call in enumerate(calls)]

        return self._toolbox.threads.submit(results)

    def reply(self, text: str) -> Future[str | None]:
        """Gives what the environment says as the user; None ends the rollout."""
        return self._toolbox.threads.submit(self._ask, "get_user_reply", text, self.max_characters)

    def finish(self, with_reward: bool, with_snapshot: bool) -> Future[Outcome]:
        """Gives what the environment says at the end, and then ends its process."""

        def outcome() -> Outcome:
            reward = self._ask("get_reward") if with_reward else None
            snapshot = self._ask("snapshot") if with_snapshot else None
            self.close()
            return Outcome(reward, snapshot)

        return self._toolbox.threads.submit(outcome)

    def close(self) -> None:
        if self._process:
            self._process.ask("close", (), SETUP_SECONDS)
            self._process.close()
        self._process = None

    def _ask(self, method: str, *arguments: Any) -> Any:
        """What the model does not call must work. So a failure here ends the run."""
        self._process = self._process or self._toolbox.fork()
        kind, answer = self._process.ask(method, arguments, SETUP_SECONDS)
        if kind == "done":
            return answer
        cause = f"On {self._source}, the environment's {method} {_what_happened(kind, answer, SETUP_SECONDS)}"
        raise RunError(f"{cause}\n  Correct it; `ftcli preprocess` tries it on some rows.")

    def _call(self, name: str, arguments: dict[str, Any], known: list[str], seed: int) -> Result:
        if name not in known:
            return Result.error(f"There is no tool {name}. The tools are {', '.join(known)}.")
        if self.is_lost:
            return Result.error("The environment has ended.")
        seconds = self._toolbox.options.timeout
        request = name, arguments, seed, self.max_characters
        if name in self._toolbox.plain_tools or self._process is None:
            process = self._toolbox.fork()
            kind, answer = process.ask("call", request, seconds)
            process.close()
        else:
            kind, answer = self._process.ask("call", request, seconds)

        if kind == "done":
            text, raised = answer
            if raised is None:
                return Result(text, attempt=Attempt(name, None))
            blame, what_happened = raised
        else:  # a tool that works refuses bad arguments, and neither hangs nor crashes on them
            text = f"No result within {seconds:g} seconds." if kind == "slow" else "The tool crashed."
            blame, what_happened = Blame.TOOL, _what_happened(kind, answer, seconds)
        given = shortened(json.dumps(arguments, ensure_ascii=False), _QUOTED_ARGUMENTS)
        failure = Failure(blame, f"On {self._source}, given {given}, it {what_happened}")
        return Result.error(text, Attempt(name, failure))


def seed_of(numbers: tuple[int, ...]) -> int:
    """Makes a seed that every random generator takes."""
    return zlib.crc32(repr(numbers).encode())


def _what_happened(kind: str, answer: str | None, seconds: float) -> str:
    """Words a request's failure, to follow the name of what failed."""
    if kind == "slow":
        return f"gave no answer in {seconds:g} seconds, and was stopped{answer or ''}."
    return answer or "ended its process."
