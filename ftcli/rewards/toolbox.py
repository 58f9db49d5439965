"""Lets the training process call an agent's tools and environment, which run in workers. Requests return Futures.

No process is used twice. An environment has a process from its rollout's start to its end, and each call of a plain
tool has another. So nothing that a rollout leaves in memory reaches another rollout.
"""

import json
import resource
import sys
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from ftcli.data.encode.replies.argument_types import Calls
from ftcli.errors import InputError, RunError, listing
from ftcli.recipe.agents import AgentOptions
from ftcli.rewards.blame import Blame
from ftcli.rewards.hosts import ToolHost
from ftcli.rewards.user_code import Snapshot, shortened
from ftcli.worker import Raised, Timeout, Worker, WorkerError

if TYPE_CHECKING:
    from ftcli.rewards.mcp_servers import McpServers

MAX_EPISODES = 512  # at once on a rank, since each may hold a process and a connection
SETUP_SECONDS = 600.0  # for all but a tool's call: loading, a reset, the user's reply and the reward
_QUOTED_ARGUMENTS = 100  # characters, in a message


class Description(NamedTuple):
    """Describes the tools and the environment that the user's files define."""

    schemas: list[dict[str, Any]]
    reward_name: str | None  # the environment's name, if it has get_reward
    answers_as_user: bool  # the environment has get_user_reply
    is_program: bool = False  # the user's own agent plays, and sends its tools with each call


class Failure(NamedTuple):
    """Tells the user why a call failed, and who is at fault."""

    blame: Blame
    description: str


class Attempt(NamedTuple):
    """Records a call that reached a tool, and its failure if it failed."""

    tool: str
    failure: Failure | None


class Result(NamedTuple):
    """The result of a tool call, whose text goes back to the model."""

    text: str
    has_failed: bool = False
    attempt: Attempt | None = None  # None if the call reached no tool

    @classmethod
    def error(cls, text: str, attempt: Attempt | None = None) -> "Result":
        return cls(str({"error": text}), has_failed=True, attempt=attempt)


class Outcome(NamedTuple):
    """The environment's reward and final state at the end of a rollout, if they were asked for."""

    reward: float | None = None
    snapshot: Snapshot | None = None


class Toolbox:
    """Runs the user's tools and environment outside this process, many at once."""

    def __init__(self, options: AgentOptions, max_characters: int = sys.maxsize) -> None:
        """Starts the worker that will load the files. Its forks cut any text to `max_characters`."""
        allow_many_processes()
        self.options = options
        self.max_characters = max_characters
        self.plain_tools = [tool.rpartition(":")[2] for tool in options.tools]
        self.threads = ThreadPoolExecutor(MAX_EPISODES)  # they only wait for workers
        self.servers: McpServers | None = None
        self._closing = ExitStack()
        self._worker = Worker.start(ToolHost)

    def __enter__(self) -> "Toolbox":
        try:
            fault = self._worker.call("load", self.options.tools, self.options.environment, timeout=SETUP_SECONDS)
        except WorkerError:
            fault = "they ended their process, or hung."
        if fault:
            self.__exit__()
            raise InputError(f"The tools cannot be loaded: {fault}\n  Correct the file, or the name.")
        if self.options.servers:
            from ftcli.rewards.mcp_servers import McpServers  # the SDK is an extra

            try:
                self.servers = McpServers(self.options.servers, self._closing)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()
        self._closing.close()
        self.threads.shutdown(cancel_futures=True)

    def describe(self) -> Description:
        """Returns the tools' schemas and what the environment can do.

        It raises an InputError unless every tool has a schema and a unique name, and the environment has a reset.
        """
        try:
            with closing(self.fork()) as worker:
                schemas, methods = worker.call("describe", timeout=SETUP_SECONDS)
        except WorkerError as error:
            fix = "Give each tool type hints, and a docstring with an Args: section. Begin other methods with _."
            cause = error if isinstance(error, Raised) else "failed."
            raise InputError(f"A tool has no schema: making it {cause}\n  {fix}") from None
        if self.servers:
            schemas += self.servers.schemas
        names = [schema["function"]["name"] for schema in schemas]
        repeated = sorted({name for name in names if names.count(name) > 1 or self.plain_tools.count(name) > 1})
        if repeated:
            raise InputError(f"trainer.tools: two tools are named {listing(repeated)}.\n  Rename one.")
        environment = (self.options.environment or "").rpartition(":")[2]
        if environment and "reset" not in methods:
            raise InputError(f"trainer.environment: {environment} has no reset.\n  Add def reset(self, **row).")
        reward_name = environment if "get_reward" in methods else None
        return Description(schemas, reward_name, answers_as_user="get_user_reply" in methods)

    def fork(self) -> Worker:
        """Starts a process that has the user's files as they were loaded."""
        return fork_of(self._worker)


def allow_many_processes() -> None:
    """Raises the limit on open files. Each process takes a socket, and the usual limit is only 1,024."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def fork_of(worker: Worker) -> Worker:
    """Forks a worker, or raises a RunError."""
    try:
        return worker.fork()
    except (EOFError, OSError) as error:
        fix = "Raise the limits on open files and processes, as ulimit shows them."
        raise RunError(f"No process can be started for a rollout ({error!r}).\n  {fix}") from error


class Session:
    """Makes one rollout's requests to the tools and to its environment, one request at a time."""

    def __init__(self, toolbox: Toolbox, source: str) -> None:
        self.max_characters = toolbox.max_characters  # a rollout lowers it, once it knows how many tokens it has
        self._toolbox = toolbox
        self._source = source
        self._environment: Worker | None = None  # the worker that holds it

    @property
    def is_lost(self) -> bool:
        """Says whether the environment's process has crashed, or has had to be killed."""
        return self._environment is not None and not self._environment.is_alive

    @property
    def is_open(self) -> bool:
        """Says whether it may hold a process or a connection, which `finish` would end."""
        return bool(self._environment or self._toolbox.servers)

    def reset(self, row: dict[str, Any], seed: int) -> Future[str | None]:
        """Resets the environment with a row's columns. The result is the text that it adds to the prompt, if any."""
        return self._toolbox.threads.submit(self._ask, "reset", row, seed, self.max_characters)

    def call(self, calls: Calls, known: list[str], seed: tuple[int, ...]) -> Future[list[Result]]:
        """Runs a turn's tool calls in order, since a call may depend on what the last did.

        `known` names the tools that the model may call, and `seed` is the turn's.
        """

        def results() -> list[Result]:
            return [self._call(*call, known, seed_of((*seed, index))) for index, call in enumerate(calls)]

        return self._toolbox.threads.submit(results)

    def reply(self, text: str) -> Future[str | None]:
        """Passes the model's text to the environment. The result is its reply as the user; None ends the rollout."""
        return self._toolbox.threads.submit(self._ask, "get_user_reply", text, self.max_characters)

    def finish(self, with_reward: bool, with_snapshot: bool) -> Future[Outcome]:
        """Asks the environment for its reward and its snapshot, where wanted, and then ends its process."""

        def outcome() -> Outcome:
            reward = snapshot = None
            if with_reward:
                reward = self._ask("get_reward")
            if with_snapshot:
                snapshot = self._ask("snapshot")
            self.close()
            return Outcome(reward, snapshot)

        return self._toolbox.threads.submit(outcome)

    def close(self) -> None:
        """Frees the environment and ends its process, and ends any sessions with MCP servers."""
        if self._toolbox.servers:
            self._toolbox.servers.end_sessions(self)
        if self._environment:
            with suppress(WorkerError):
                self._environment.call("close", timeout=SETUP_SECONDS, interrupt=True)
            self._environment.close()
        self._environment = None

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the environment that is not a tool. These must work, so a failure ends the run."""
        self._environment = self._environment or self._toolbox.fork()
        try:
            return self._environment.call(method, *arguments, timeout=SETUP_SECONDS, interrupt=True)
        except WorkerError as error:
            cause = f"On {self._source}, the environment's {method} {error}"
            raise RunError(f"{cause}\n  Correct it; `ftcli preprocess` tries it on some rows.") from None

    def _call(self, name: str, arguments: dict[str, Any], known: list[str], seed: int) -> Result:
        """Runs one tool call. Whatever goes wrong in it becomes the result's text, for the model."""
        if name not in known:
            return Result.error(f"There is no tool {name}. The tools are {', '.join(known)}.")
        if self.is_lost:
            return Result.error("The environment has ended.")
        servers = self._toolbox.servers
        if servers and name in servers:
            text, raised = servers.call(self, name, arguments, self._toolbox.options.timeout)
            text = shortened(text, self.max_characters)
        else:
            text, raised = self._call_function(name, arguments, seed)

        if raised is None:
            return Result(text, attempt=Attempt(name, None))
        blame, what_happened = raised
        given = shortened(json.dumps(arguments, ensure_ascii=False), _QUOTED_ARGUMENTS)
        failure = Failure(blame, f"On {self._source}, given {given}, it {what_happened}")
        return Result.error(text, Attempt(name, failure))

    def _call_function(self, name: str, arguments: dict[str, Any], seed: int) -> tuple[str, tuple[Blame, str] | None]:
        """Calls a function or a method of the environment, and returns what `ToolHost.call` does."""
        seconds = self._toolbox.options.timeout
        worker = self._environment
        if name in self._toolbox.plain_tools or worker is None:
            worker = self._toolbox.fork()
        try:
            text, raised = worker.call(
                "call", name, arguments, seed, self.max_characters, timeout=seconds, interrupt=True
            )
        except WorkerError as error:  # a tool that works refuses bad arguments, and neither hangs nor crashes on them
            text = "The tool crashed."
            if isinstance(error, Timeout):
                text = f"No result within {seconds:g} seconds."
            raised = Blame.TOOL, str(error)
        if worker is not self._environment:
            worker.close()
        return text, raised


def seed_of(numbers: tuple[int, ...]) -> int:
    """Makes a seed that every random generator takes."""
    return zlib.crc32(repr(numbers).encode())
