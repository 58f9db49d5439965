"""Opens the model that `generate` or `chat` is given as an Answerer, and checks the flags that go with it."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ftcli.build.agent import build_agent, describe_tools
from ftcli.commands.any_model import is_run, open_source
from ftcli.commands.generate.answering import Answerer
from ftcli.commands.generate.prompts import PromptEncoder
from ftcli.commands.given import ModelLike, is_recipe, is_url
from ftcli.commands.model_source import Model, ModelSource, open_model
from ftcli.commands.served import ServedModel
from ftcli.disk.journal import Journal
from ftcli.errors import InputError
from ftcli.metrics.choices import build_choices
from ftcli.observer import Observer
from ftcli.recipe.flags import choices_of, sampling_of
from ftcli.recipe.sampling import Sampling
from ftcli.rewards.tool_health import ToolHealth
from ftcli.serving.endpoint import Endpoint, ServerFlags


class Asking(NamedTuple):
    """The flags that say which model answers, and how."""

    model: ModelLike
    like: ModelLike | None  # a run or a recipe that builds its prompts
    base: bool
    base_model: Path | None
    system: str | None
    sampling: Mapping[str, float | None]
    seed: int
    server: ServerFlags
    choices: str | Sequence[str] | None = None


def open_asked(asking: Asking, observer: Observer) -> ModelSource:
    """Opens the model's source, with the prompts of any run or recipe that it is to be like."""
    if not is_url(asking.model):
        asking.server.require_unused()
    if asking.like is None:
        return open_source(asking.model, asking.base_model, observer)
    if is_run(asking.model) or is_recipe(asking.model):
        raise InputError(
            "--like: MODEL is a run or a recipe, so it already has prompt templates.\n  Leave the flag out."
        )
    if not (is_run(asking.like) or is_recipe(asking.like)):
        raise InputError(
            f"--like: {asking.like} is neither a run nor a recipe.\n  "
            "Give the run or recipe whose prompt templates you want."
        )
    lender = open_source(asking.like, asking.base_model if is_run(asking.like) else None, observer)
    return open_source(asking.model, None if is_run(asking.like) else asking.base_model, observer, lender)


def open_answerer(
    source: ModelSource,
    asking: Asking,
    journal: Journal,
    observer: Observer,
    samples: int = 1,
    rewarded: bool = False,
    runs_program: bool = True,
) -> Answerer:
    """Returns what answers with the source's model. `samples` of each prompt will be drawn, and may be `rewarded`.

    Without `runs_program`, the model of a run with trainer.agent answers by itself.
    """
    if source.has_head:
        raise InputError(
            f"{source.name} is {source.kind}, which writes no text.\n  Give it texts with `ftcli generate`."
        )
    sampling = _sampling(source, asking, samples)
    model = open_model(source, tuned=not asking.base)
    if source.scores and asking.base and model.base.lacks_head:
        raise InputError("--base: this run's base model gives no scores.\n  Leave the flag out.")
    agent = source.recipe.trainer.agent_options
    tools = None
    if agent and (runs_program or not agent.program):
        source.check_code(observer.warn, rewards=False)
        tools = describe_tools(source.recipe)
    encoder = PromptEncoder(model, asking.system, observer, tools, rewarded)
    answerer = Answerer(model, encoder, sampling, asking.seed, observer)
    if source.is_served:
        answerer.server = _server(model, encoder, asking, journal, observer)
    wanted = choices_of(asking.choices)
    if wanted:
        if source.scores or not source.has_chats or tools:
            raise InputError("--choices: this run was not trained to answer prompts.\n  Leave the flag out.")
        if any(value is not None for value in asking.sampling.values()) or samples > 1:
            raise InputError("With --choices, nothing is sampled.\n  Leave the sampling flags out.")
        answerer.choices = build_choices(wanted, source.state.labels or (), model.merger, observer.warn)
    else:
        closing = ExitStack()
        answerer.agent = build_agent(source.recipe, encoder.merger, tools, closing, ToolHealth(observer.warn))
        weakref.finalize(answerer, closing.close)
    return answerer


def _sampling(source: ModelSource, asking: Asking, samples: int) -> Sampling:
    """Returns how answers are drawn. By default one answer is greedy, and several are at temperature 1."""
    if not 0 <= asking.seed < 2**32:
        raise InputError(f"--seed: {asking.seed} is out of range.\n  Write a number from 0 to {2**32 - 1}.")
    if source.scores and any(value is not None for value in asking.sampling.values()):
        raise InputError("A reward model samples nothing.\n  Leave the sampling flags out.")
    trained = source.recipe.trainer.sampling_options or Sampling()
    usual = Sampling(max_new_tokens=trained.max_new_tokens, temperature=1 if samples > 1 else 0)
    sampling = sampling_of(usual, asking.sampling)
    if samples > 1 and not sampling.temperature:
        raise InputError("--samples: at temperature 0 they would all be the same.\n  Raise --temperature.")
    return sampling


def _server(model: Model, encoder: PromptEncoder, asking: Asking, journal: Journal, observer: Observer) -> ServedModel:
    given = {"--choices": asking.choices, "--seed": asking.seed}
    for flag, value in given.items():
        if value:
            raise InputError(f"{flag} cannot be used with a model on a server.\n  Leave the flag out.")
    endpoint = Endpoint(str(asking.model), asking.server, journal, observer.warn)
    return ServedModel(endpoint, asking.server.send, model, encoder.merger)
