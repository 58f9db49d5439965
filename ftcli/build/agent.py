"""This module builds an agent: the schemas of its tools for the prompts, and the processes that run them."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.merging import Merger
from ftcli.errors import InputError
from ftcli.generation.agent import Agent, ToolAgent
from ftcli.recipe.agents import AGENT_REWARD, AgentProgram
from ftcli.recipe.rewards import reward_names
from ftcli.recipe.schema import Recipe
from ftcli.rewards.program import ProgramRunner
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.toolbox import Description, Toolbox

M = TypeVar("M", bound=Merger)
_POLICY = "policy"  # the model's name at the endpoint of a run


def describe_tools(recipe: Recipe) -> Description | None:
    """Returns the schemas and abilities of the recipe's tools and environment, or None if it has neither.

    It loads the user's files in another process.
    """
    options = recipe.trainer.agent_options
    if options is None:
        return None
    tools = Description([], AGENT_REWARD, answers_as_user=False, is_program=True)
    if not options.program:
        with Toolbox(options) as toolbox:
            tools = toolbox.describe()
    names = reward_names(recipe.trainer.reward_specs)
    if not names and not tools.reward_name:
        raise InputError(
            "trainer.rewards: grpo has no reward.\n  "
            "List at least one reward, or give the environment a get_reward method."
        )
    if tools.reward_name in names:
        owner = "agent" if options.program else "environment"
        raise InputError(f"trainer.rewards: {tools.reward_name} is also the {owner}'s name.\n  Rename one.")
    return tools


def with_tools(merger: M, tools: Description | None) -> M:
    """Returns a copy of the Merger that shows the tools in every prompt. Raises if the template cannot have them."""
    if tools is None or tools.is_program:
        return merger
    assert isinstance(merger.renderer, ChatRenderer)  # an agent without a chat template has been refused
    if tools.schemas:
        merger.renderer.require_tools()
    return replace(merger, tools=tools.schemas)


def build_agent(
    recipe: Recipe, merger: Merger, tools: Description | None, closing: ExitStack, health: ToolHealth
) -> Agent | None:
    """Returns the recipe's agent, if it has one. Its processes end with `closing`. `merger` is from `with_tools`."""
    options = recipe.trainer.agent_options
    if tools is None or options is None:
        return None
    if options.program:
        return _program_agent(options.program, merger, tools, closing, health.warn)
    rewards = [file for key, file in recipe.code_files().items() if key.startswith("trainer.rewards")]
    # An environment's snapshot can be large, so it is taken only if the user's code mentions it. A function may take
    # the snapshots through **kwargs, so its signature would not tell.
    files = (file for file in (*rewards, *recipe.metric_files()) if file.is_file())
    are_read = any(b"environments" in file.read_bytes() for file in files)
    max_characters = merger.cap * merger.tokens.longest_token if merger.cap else sys.maxsize
    toolbox = closing.enter_context(Toolbox(options, max_characters))
    return ToolAgent(merger, toolbox, tools, takes_snapshots=are_read, health=health)


def _program_agent(
    options: AgentProgram, merger: Merger, description: Description, closing: ExitStack, warn: Callable[[str], None]
) -> Agent:
    """Starts the endpoint on loopback, and loads the user's agent. Its processes end first, so no thread waits on."""
    from ftcli.generation.program_agent import ProgramAgent  # only such a run pays for importing the web server
    from ftcli.generation.server.app import ChatServer

    server = ChatServer(_POLICY)
    closing.callback(server.close)
    threads = ThreadPoolExecutor(options.at_once)
    closing.callback(threads.shutdown, cancel_futures=True)
    program = closing.enter_context(ProgramRunner(options, server.url, _POLICY))
    return ProgramAgent(merger, description, server, program, threads, warn)
