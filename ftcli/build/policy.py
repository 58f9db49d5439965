"""Makes a loaded base model the policy: the model that trains, with its runner and its engine."""

from typing import Any, NamedTuple

from ftcli.build.config import BuildContext
from ftcli.build.model import build_policy
from ftcli.build.runner import build_training_runner
from ftcli.engines.base import Engine
from ftcli.model.summary import parameter_counts
from ftcli.runs.state import RaceResult
from ftcli.training.race import Course
from ftcli.training.runner import ModelRunner
from ftcli.training.speed import ForwardCost


class Policy(NamedTuple):
    """The model that trains, as it is before step 1."""

    model: Any
    adapter: Any | None  # peft's wrapper
    trained_parameters: int
    parameters: int
    cost: ForwardCost
    runner: ModelRunner
    fastest: RaceResult | None  # of the ways to compute, if they were timed


def new_policy(
    context: BuildContext, base: Any, teacher: ModelRunner | None, samples: bool, course: Course
) -> tuple[Policy, Engine]:
    """Makes a loaded base model trainable, gives it to its engine, and checks it."""
    model, adapter = build_policy(base, context.recipe, context.models, context.ranks, context.observer)
    trained, total = parameter_counts(model)  # before the engine shards them
    cost = ForwardCost.of(model)
    runner, engine, fastest = build_training_runner(context, model, teacher, samples, course)
    return Policy(model, adapter, trained, total, cost, runner, fastest), engine
