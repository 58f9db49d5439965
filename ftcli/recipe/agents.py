"""Defines the keys that give a rollout several turns: MCP servers among `trainer.tools`, and `trainer.agent`."""

import shlex
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from ftcli.recipe.marks import Mark
from ftcli.recipe.rewards import FunctionName
from ftcli.recipe.values import AbsolutePath, Count, Seconds, Section, Text, WebAddress, folder_of, short_form

AGENT_REWARD = "agent"  # the name under which the reward of trainer.agent is logged


def _words(value: Any) -> Any:
    """Splits a command that is written as one line, as a shell would."""
    return shlex.split(value) if isinstance(value, str) else value


Command = Annotated[list[Text], BeforeValidator(_words, json_schema_input_type=Text | list[Text]), Mark.SECRET]


class _RunsCommand(Section):
    command: Command = Field(default_factory=list)
    """The program to run and its arguments, as one line or a list. It is not run through a shell."""
    folder: AbsolutePath | None = None
    """The command's working directory. null uses the recipe's folder."""

    @model_validator(mode="before")
    @classmethod
    def _in_the_recipes_folder(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not value.get("command") or value.get("folder"):
            return value
        command = value["command"]
        return value | {"folder": folder_of(command[0] if isinstance(command, list) else command)}


class McpServer(_RunsCommand):
    """Names an MCP server whose tools the model may call."""

    url: WebAddress | None = None
    """For an MCP server: its streamable HTTP address. Give either url or command."""
    api_key_variable: Text | None = None
    """For an MCP server at a url: the environment variable that holds its bearer token."""
    only: list[Text] = Field(default_factory=list)
    """For an MCP server: the names of the tools to offer the model. An empty list offers every tool."""
    shared: bool = False
    """For an MCP server: use one session for all rollouts. That is faster, but correct only if the server keeps no
    state."""

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs either a command or a url. Give one of them.")
        return self


class AgentProgram(_RunsCommand):
    """Names the user's own agent, which plays each rollout by calling the policy as it would call OpenAI."""

    function: FunctionName | None = None
    """The agent, written as file.py:function. Give either function or command."""
    timeout: Seconds = 600
    """A rollout fails if the agent goes this many seconds without calling the model or finishing."""
    max_calls: Count = 100
    """The maximum number of calls to the model in one rollout."""
    at_once: Count = 64
    """The maximum number of rollouts that each training process runs at a time. Each rollout is a separate process."""

    @model_validator(mode="after")
    def _has_one_program(self) -> Self:
        if bool(self.command) == bool(self.function):
            raise ValueError("needs either a function or a command. Give one of them.")
        return self


def _kind_of_tool(value: Any) -> str:
    return "server" if isinstance(value, dict | McpServer) else "function"


Tool = Annotated[
    Annotated[FunctionName, Tag("function")] | Annotated[McpServer, Tag("server")], Discriminator(_kind_of_tool)
]
WrittenAgent = Annotated[AgentProgram | None, short_form("agent", Text | AgentProgram | None)]


class AgentOptions(NamedTuple):
    """Holds the keys that give a rollout several turns: tools and an environment, or else the user's own agent."""

    tools: list[str]  # the functions
    environment: str | None
    max_turns: int
    timeout: float
    servers: tuple[McpServer, ...] = ()
    program: AgentProgram | None = None

    @property
    def takes_rows(self) -> bool:
        """Returns whether the user's code is given each row. It may then add to the prompt, and give a reward."""
        return bool(self.environment or self.program)
