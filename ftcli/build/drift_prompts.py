"""Tokenises the general prompts on which a run's drift is measured, and the others on which it is held.

The built-in prompts are in drift_prompts.yaml. They are model-written.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from ftcli.build.run_models import RunModels
from ftcli.build.tokenizer import merger_for
from ftcli.data.cache.splits import Split, build_splits
from ftcli.data.cache.tokenising import Tokeniser
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.tokens import UnfitError, led_by
from ftcli.data.formats.conversation import Conversation, Message, Part
from ftcli.errors import InputError
from ftcli.generation.types import Ids
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe.data import Data, Source, Task, TrainOn
from ftcli.recipe.schema import Recipe

_KEY = "trainer.drift_prompts"
_MEASURED = 24  # of the user's prompts, which is as many as the built-in set has
_TRAINED = 1000  # of the user's prompts at most, since the base answers them all before step 1
_SHORTEST_ANSWER = 8  # tokens, for which the model's context must have room


class DriftPrompts(NamedTuple):
    """The tokens of the general prompts. No prompt is in both lists."""

    measured: list[Ids]
    trained: list[Ids]  # empty without max_drift
    fingerprint: str | None  # of the user's file, if the run trains on it


def build_drift_prompts(recipe: Recipe, models: RunModels, observer: Observer) -> DriftPrompts | None:
    """Returns the prompts that the model can answer, or None if the run does not measure its drift."""
    options = recipe.trainer
    if not options.has_drift:
        return None
    fingerprint = None
    if options.drift_prompts:
        rows = _users_rows(options.drift_prompts, recipe, models, observer)
        fingerprint = rows.origins[0].fingerprint
        shuffled = np.random.RandomState(0).permutation(len(rows))[: _MEASURED + _TRAINED]
        prompts = _answerable([rows[int(index)].sequences[0].ids for index in shuffled], models)
        count = min(_MEASURED, (len(prompts) + 1) // 2 if options.max_drift else len(prompts))
        measured, trained = prompts[:count], prompts[count:]
    else:
        written = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.BaseLoader)
        measured = _answerable(_built_in(written["measured"], recipe, models), models)
        trained = _answerable(_built_in(written["trained"], recipe, models), models) if options.max_drift else []
    if options.max_drift and not (measured and trained):
        cause = "trainer.max_drift needs two or more different prompts that fit the model's context."
        raise InputError(f"{cause}\n  Give them in {_KEY}.")
    if not measured:
        return None
    if not options.max_drift:
        return DriftPrompts(measured, [], None)
    return DriftPrompts(measured, trained, fingerprint)


def _users_rows(source: Source, recipe: Recipe, models: RunModels, observer: Observer) -> Split:
    """Returns a row for each of the source's different prompts."""
    options = recipe.preprocessing.model_copy(update={"train_on": TrainOn.ANSWERS})
    merger = merger_for(options, models.base, Task.PROMPTS, _SHORTEST_ANSWER)
    tokeniser = Tokeniser(merger, Task.PROMPTS, recipe.data.on_error == "skip", observer)
    rows, _ = build_splits(Data(train=source), tokeniser)
    if rows.has_images:
        raise InputError(f"{_KEY}: these rows have images.\n  Give prompts that are only text.")
    return rows.only(rows.name, rows.used & ~rows.repeats("prompt", rows.used))


def _built_in(written: dict[str, list[str]], recipe: Recipe, models: RunModels) -> list[Ids]:
    """Tokenises requests to answer, and openings of texts to continue.

    A request is plain text too if the run brings a new chat template, since learning that template is not forgetting.
    """
    merger = replace(models.merger, tools=None)
    knows_template = bool(merger.renderer.template) and not recipe.preprocessing.replaces_template
    prompts = [_as_chat(merger, text) if knows_template else _as_text(merger, text) for text in written["requests"]]
    return prompts + [_as_text(merger, text) for text in written["openings"]]


def _as_chat(merger: Merger, text: str) -> Ids:
    """Tokenises a user's message. If the template needs more than that, such as a system message, it is plain text."""
    messages = (Message("user", (Part(text),)),)
    with suppress(UnfitError):
        return np.array(merger.prompt_for(Conversation(_KEY, messages), messages), np.int32)
    return _as_text(merger, text)


def _as_text(merger: Merger, text: str) -> Ids:
    return np.array(led_by(merger.tokens.leading_ids, merger.tokens.encode(text)), np.int32)


def _answerable(prompts: list[Ids], models: RunModels) -> list[Ids]:
    """Leaves out each prompt that nearly fills the model's context, or has a token without an embedding."""
    config = models.base.text_config
    longest = (context_length(config) or np.inf) - _SHORTEST_ANSWER
    return [ids for ids in prompts if 0 < len(ids) <= longest and ids.max() < config.vocab_size]
