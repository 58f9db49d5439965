"""Holds what runs inside the workers: the host of the rewards, and the host of the tools and the environment.

Each of those workers imports this module, so it must not import torch or the recipe.
"""

import gc
import inspect
import os
import random
import sys
from collections import defaultdict
from functools import cached_property
from statistics import fmean
from typing import Any

from ftcli.rewards.blame import Blame, blame_for
from ftcli.rewards.functions import BUILT_IN, LARGEST_REWARD, Options, RewardSample
from ftcli.rewards.user_code import Snapshot, UserCodeHost, call_with, globals_beside, load, shortened

_NOT_TOOLS = ("reset", "get_reward", "get_user_reply")


class RewardHost(UserCodeHost):
    """Computes the built-in rewards and the user's reward functions."""

    def load(self, options: Options) -> None:
        """Loads a reward's function, if it is the user's, and raises if that cannot be called."""
        if options["type"] == "python":
            self.running = options["function"]
            inspect.signature(load(self.running))

    def built_in(self, options: Options, samples: list[RewardSample]) -> list[float | None]:
        """Returns a built-in reward's value for each sample."""
        self.running = ""
        return [BUILT_IN[options["type"]](options, sample) for sample in samples]

    def function(
        self, name: str, arguments: dict[str, Any], snapshots: list[Snapshot]
    ) -> tuple[list[float | None], dict[str, float]]:
        """Calls the function file.py:name, and returns its values and the mean of each metric that it logged."""
        self.running = name
        function = load(name)
        logged = defaultdict[str, list[float]](list)

        def log_metric(name: str, value: float) -> None:
            logged[str(name)].append(float(value))

        # The arguments are those that TRL passes.
        arguments |= {"log_metric": log_metric, "log_extra": lambda *_, **__: None}
        if snapshots:
            arguments["environments"] = [snapshot.restored() for snapshot in snapshots]
        values = self.awaited(call_with(function, arguments))
        if isinstance(values, str | dict) or not hasattr(values, "__iter__"):
            raise TypeError(f"it returned {type(values).__name__}, and not a list with a number for each completion")
        rewards = [None if value is None else float(value) for value in values]
        return rewards, {metric: fmean(numbers) for metric, numbers in logged.items()}


class ToolHost(UserCodeHost):
    """Runs the user's tools and environment.

    The first worker only loads the files. All other calls go to its forks, so each starts from the files as loaded.
    """

    can_fork = True

    def load(self, tools: list[str], environment: str | None) -> str | None:
        """Loads each file.py:name. Returns why one of them cannot be loaded, or None."""
        for name in filter(None, [*tools, environment]):
            self.running = name
            try:
                load(name)
            except BaseException as error:
                return f"{os.path.basename(name)} {self.describe_error(error)}"
        self.running = environment or next(iter(tools), "")
        self._tools = {name.rpartition(":")[2]: name for name in tools}
        self._environment_name = environment or ""
        self._factory = load(environment) if environment else None
        return None

    @cached_property
    def _environment(self) -> Any:
        return self._factory() if self._factory else None

    def describe(self) -> tuple[list[dict[str, Any]], list[str]]:
        """Returns the tools' JSON schemas, and which of reset, get_reward and get_user_reply the environment has."""
        from transformers.utils.chat_template_utils import get_json_schema

        # A class is not instantiated for its schemas; a function has to be called to learn its class.
        kind = self._factory if inspect.isclass(self._factory) else type(self._environment)
        functions = [(name, load(location)) for name, location in self._tools.items()]
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_") and name not in _NOT_TOOLS:
                functions.append((name, method))
        schemas = []
        for name, function in functions:
            schemas.append(get_json_schema(function))
            schemas[-1]["function"]["name"] = name
        return schemas, [name for name in _NOT_TOOLS if hasattr(kind, name)]

    def reset(self, row: dict[str, Any], seed: int, max_characters: int) -> str | None:
        """Calls the environment's reset with a row's columns, and returns the text that it adds to the prompt.

        A group's rollouts have one seed, so an environment that draws its task gives them all the same.
        """
        instance = self._environment
        attributes = [*vars(type(instance)).values(), *getattr(instance, "__dict__", {}).values()]
        seed_generators(seed, [*globals_beside(self._environment_name), *attributes])
        return _text_or_none(self.awaited(call_with(instance.reset, row)), max_characters)

    def call(
        self, name: str, arguments: dict[str, Any], seed: int, max_characters: int
    ) -> tuple[str, tuple[Blame, str] | None]:
        """Calls a tool, and returns the text for the model and the failure, if the tool raised.

        A failure is who is to blame, and a description for the user.
        """
        if name in self._tools:
            self.running = self._tools[name]
            function = load(self.running)
            seed_generators(seed, globals_beside(self.running))
        else:
            function = getattr(self._environment, name)
        try:
            return _text(self.awaited(function(**arguments)), max_characters), None
        except (Exception, SystemExit) as error:
            failure = blame_for(error, function, arguments), _text(self.describe_error(error), max_characters)
            return _text(f"{type(error).__name__}: {error}", max_characters), failure

    def get_user_reply(self, text: str, max_characters: int) -> str | None:
        return _text_or_none(self.awaited(self._environment.get_user_reply(text)), max_characters)

    def get_reward(self) -> float | None:
        return as_reward(self.awaited(self._environment.get_reward()))

    def snapshot(self) -> Snapshot:
        return Snapshot.of(self._environment_name, self._environment)

    def close(self) -> None:
        """Frees the environment, so that its `__del__` runs and its temporary files are removed."""
        vars(self).pop("_environment", None)
        gc.collect()


def as_reward(value: Any) -> float | None:
    """Returns what the user's code gave as a reward. Raises unless it is None or a finite number of a usable size."""
    if value is None:
        return None
    if not hasattr(value, "__float__") or not abs(value) <= LARGEST_REWARD:
        raise ValueError(f"it returned {shortened(repr(value), 60)}, and not a finite number up to {LARGEST_REWARD:g}")
    return float(value)


def seed_generators(seed: int, values: list[Any]) -> None:
    """Seeds the global random generators, and any generators among `values`.

    Every fork would otherwise have them in the same state.
    """
    numpy = sys.modules.get("numpy")
    random.seed(seed)
    if numpy:
        numpy.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)
    for place, value in enumerate(values, 1):
        value_seed = (seed + place) % 2**32
        if isinstance(value, random.Random) or (numpy and isinstance(value, numpy.random.RandomState)):
            value.seed(value_seed)
        elif numpy and isinstance(value, numpy.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(value_seed).state


def _text(value: Any, max_characters: int) -> str:
    """Returns a result as valid Unicode, cut to `max_characters`. A list of text parts gives their text."""
    if isinstance(value, list) and value and all(map(_is_text_part, value)):
        value = "".join(part["text"] for part in value)
    return shortened(str(value), max_characters).encode(errors="replace").decode()


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text"


def _text_or_none(value: Any, max_characters: int) -> str | None:
    if value is None:
        return None
    return _text(value, max_characters)
