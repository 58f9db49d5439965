"""This module builds an agent: the schemas of its tools for the prompts, and the processes that run them."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.merging import Merger
from ftcli.errors import InputError
from ftcli.generation.agent import Agent
from ftcli.recipe.rewards import reward_names
from ftcli.recipe.schema import Recipe
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.toolbox import Description, Toolbox

M = TypeVar("M", bound=Merger)


def describe_tools(recipe: Recipe) -> Description | None:
    """Returns the schemas and abilities of the recipe's tools and environment, or None if it has neither.

    It loads the user's files in another process.
    """
    options = recipe.trainer.agent_options
    if options is None:
        return None
    with Toolbox(options) as toolbox:
        tools = toolbox.describe()
    names = reward_names(recipe.trainer.reward_specs)
    if not names and not tools.reward_name:
        raise InputError("trainer.rewards: there are none.\n  List some, or give the environment a get_reward method.")
    if tools.reward_name in names:
        raise InputError(f"trainer.rewards: {tools.reward_name} is also the environment's name.\n  Rename one.")
    return tools


def with_tools(merger: M, tools: Description | None) -> M:
    """Returns a copy of the Merger that shows the tools in every prompt. Raises if the template cannot have them."""
    if tools is None:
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
    rewards = [file for key, file in recipe.code_files().items() if key.startswith("trainer.rewards")]
    # An environment's snapshot can be large, so it is taken only if the user's code mentions it. A function may take
    # the snapshots through **kwargs, so its signature would not tell.
    files = (file for file in (*rewards, *recipe.metric_files()) if file.is_file())
    are_read = any(b"environments" in file.read_bytes() for file in files)
    max_characters = merger.cap * merger.tokens.longest_token if merger.cap else sys.maxsize
    toolbox = closing.enter_context(Toolbox(options, max_characters))
    return Agent(merger, toolbox, tools, takes_snapshots=are_read, health=health)
