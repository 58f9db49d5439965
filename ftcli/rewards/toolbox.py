"""An agent's tools and environment, as the training process sees them: each request gives a Future.

No process is used twice. An environment has a process from its rollout's start to its end, and each call of a plain
tool has another. So nothing that a rollout leaves in memory reaches another rollout.
"""

import json
import resource
import sys
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple

from ftcli.data.encode.replies.argument_types import Calls
from ftcli.errors import InputError, RunError, listing
from ftcli.recipe.trainers import AgentOptions
from ftcli.rewards.blame import Blame
from ftcli.rewards.hosts import ToolHost
from ftcli.rewards.user_code import Snapshot, shortened
from ftcli.worker import Raised, Timeout, Worker, WorkerError

MAX_EPISODES = 512  # at once on a rank, since each may hold a process and a connection
SETUP_SECONDS = 600.0  # for all but a tool's call: loading, a reset, the user's reply and the reward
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


class Toolbox:
    """Runs the user's tools and environment outside this process, many at once."""

    def __init__(self, options: AgentOptions, max_characters: int = sys.maxsize) -> None:
        """The processes cut any text that is longer than `max_characters`."""
        with suppress(ValueError, OSError):  # each process takes a socket, and the usual limit is only 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.options = options
        self.max_characters = max_characters
        self.plain_tools = [tool.rpartition(":")[2] for tool in options.tools]
        self.threads = ThreadPoolExecutor(MAX_EPISODES)  # which only wait
        self._worker = Worker.start(ToolHost)

    def __enter__(self) -> "Toolbox":
        try:
            fault = self._worker.call("load", self.options.tools, self.options.environment, timeout=SETUP_SECONDS)
        except WorkerError:
            fault = "they ended their process, or hung."
        if fault:
            self.__exit__()
            raise InputError(f"The tools cannot be loaded: {fault}\n  Correct the file, or the name.")
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self.threads.shutdown(cancel_futures=True)

    def describe(self) -> Description:
        """It raises an InputError unless every tool has a schema, and a name of its own."""
        try:
            with closing(self.fork()) as worker:
                schemas, methods = worker.call("describe", timeout=SETUP_SECONDS)
        except WorkerError as error:
            fix = "Give each tool type hints, and a docstring with an Args: section. Begin other methods with _."
            cause = error if isinstance(error, Raised) else "failed."
            raise InputError(f"A tool has no schema: making it {cause}\n  {fix}") from None
        names = [schema["function"]["name"] for schema in schemas]
        listed = self.plain_tools
        if twice := sorted({name for name in names if max(names.count(name), listed.count(name)) > 1}):
            raise InputError(f"trainer.tools: two tools are named {listing(twice)}.\n  Rename one.")
        environment = (self.options.environment or "").rpartition(":")[2]
        if environment and "reset" not in methods:
            raise InputError(f"trainer.environment: {environment} has no reset.\n  Add def reset(self, **row).")
        return Description(schemas, environment if "get_reward" in methods else None, "get_user_reply" in methods)

    def fork(self) -> Worker:
        """Starts a process that has the user's files as they were loaded."""
        try:
            return self._worker.fork()
        except (EOFError, OSError) as error:
            fix = "Raise the limits on open files and processes, as ulimit shows them."
            raise RunError(f"No process can be started for a tool ({error!r}).\n  {fix}") from error


class Session:
    """One rollout's use of the Toolbox. It makes one request at a time."""

    def __init__(self, toolbox: Toolbox, source: str) -> None:
        self.max_characters = toolbox.max_characters  # a rollout lowers it, once it knows how much room it has
        self._toolbox = toolbox
        self._source = source
        self._environment: Worker | None = None  # the worker that holds it

    @property
    def is_lost(self) -> bool:
        """Whether its environment's process has crashed, or has had to be killed."""
        return self._environment is not None and not self._environment.is_alive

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
        if self._environment:
            with suppress(WorkerError):
                self._environment.call("close", timeout=SETUP_SECONDS, interrupt=True)
            self._environment.close()
        self._environment = None

    def _ask(self, method: str, *arguments: Any) -> Any:
        """What the model does not call must work. So a failure here ends the run."""
        self._environment = self._environment or self._toolbox.fork()
        try:
            return self._environment.call(method, *arguments, timeout=SETUP_SECONDS, interrupt=True)
        except WorkerError as error:
            cause = f"On {self._source}, the environment's {method} {error}"
            raise RunError(f"{cause}\n  Correct it; `ftcli preprocess` tries it on some rows.") from None

    def _call(self, name: str, arguments: dict[str, Any], known: list[str], seed: int) -> Result:
        if name not in known:
            return Result.error(f"There is no tool {name}. The tools are {', '.join(known)}.")
        if self.is_lost:
            return Result.error("The environment has ended.")
        seconds = self._toolbox.options.timeout
        worker = self._environment
        if name in self._toolbox.plain_tools or worker is None:
            worker = self._toolbox.fork()
        try:
            text, raised = worker.call(
                "call", name, arguments, seed, self.max_characters, timeout=seconds, interrupt=True
            )
        except WorkerError as error:  # a tool that works refuses bad arguments, and neither hangs nor crashes on them
            text = f"No result within {seconds:g} seconds." if isinstance(error, Timeout) else "The tool crashed."
            raised = Blame.TOOL, str(error)
        if worker is not self._environment:
            worker.close()

        if raised is None:
            return Result(text, attempt=Attempt(name, None))
        blame, what_happened = raised
        given = shortened(json.dumps(arguments, ensure_ascii=False), _QUOTED_ARGUMENTS)
        failure = Failure(blame, f"On {self._source}, given {given}, it {what_happened}")
        return Result.error(text, Attempt(name, failure))


def seed_of(numbers: tuple[int, ...]) -> int:
    """Makes a seed that every random generator takes."""
    return zlib.crc32(repr(numbers).encode())
