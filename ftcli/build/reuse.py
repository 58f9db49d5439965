"""Keeps what one run has built for the next run in the same process, as a sweep does for its trials.

    If the next run differs only in...   it takes over
    the optimizer                        the model with its adapter, checked and compiled
    the adapter, or that too             the frozen weights

Both take over the reference's scores. A run that tunes every weight changes them, so it leaves only those scores.
"""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ftcli.build.config import BuildContext
from ftcli.build.model import load_base
from ftcli.build.policy import Policy
from ftcli.build.runner import build_engine
from ftcli.engines.base import Engine
from ftcli.model.structure import head_modules
from ftcli.recipe.models import Lora
from ftcli.runs.state import Identity

_NOT_OF_THE_MODEL = {"optimizer", "output_dir"}


@dataclass
class Reusable:
    """What the earlier runs of this process have left. Each part is used only by a run that would build the same."""

    _shared_settings: Any = None  # of the runs that everything here is from
    _base: Any = None  # with no adapter
    _policy: Policy | None = None
    _policy_settings: Any = None
    _first_weights: tuple[tuple[Tensor, Tensor], ...] = ()  # each trained weight of the policy, and its value at step 0
    scored_in: Path | None = None  # the folder of a run that has the reference's scores

    @property
    def has_weights(self) -> bool:
        return self._base is not None or self._policy is not None

    def release_weights(self) -> None:
        self._base = self._policy = None
        self._first_weights = ()

    def keep_only_for(self, identity: Identity) -> None:
        """Lets go of all that this run cannot use. Call it before the run's memory is planned."""
        recipe = identity.recipe
        shared = recipe.model_dump(exclude={*_NOT_OF_THE_MODEL, "adapter"})
        settings = [shared, identity.fingerprints, identity.tokens, recipe.has_fp32_weights, type(recipe.adapter)]
        if settings != self._shared_settings:
            self._shared_settings = settings
            self.scored_in = None
            self.release_weights()

    def policy(self, context: BuildContext, build: Callable[[Any], tuple[Policy, Engine]]) -> tuple[Policy, Engine]:
        """Returns the policy at step 0, and a new engine. `build` makes both from a loaded base model."""
        recipe = context.recipe
        # Sharding replaces the weights, and quantize_for rounds them anew for each adapter.
        if not recipe.removable_adapter or recipe.engine.type != "ddp" or context.ranks.size > 1:
            return build(load_base(recipe, context.models, context.ranks))
        assert recipe.adapter is not None
        settings = [recipe.model_dump(exclude={*_NOT_OF_THE_MODEL, "adapter"})]
        settings.append(recipe.adapter.model_dump(exclude={"lora_plus"}))
        if self._policy and settings == self._policy_settings:
            context.observer.note("Going on with the model that is loaded and checked")
            return self._restarted(self._policy, context)

        self._policy, self._first_weights = None, ()
        gc.collect()
        policy, engine = build(self._base_for(context))
        self._policy = policy._replace(runner=replace(policy.runner, score=policy.runner.scorer))  # without the engine
        self._policy_settings = settings
        self._first_weights = tuple(
            (weight, weight.detach().to("cpu", copy=True)) for weight in engine.trained.values()
        )
        return policy, engine

    def _restarted(self, policy: Policy, context: BuildContext) -> tuple[Policy, Engine]:
        for weight, first in self._first_weights:
            weight.detach().copy_(first)
            weight.grad = None
        engine = build_engine(context.recipe, policy.runner.scorer, context.ranks, [], context.models.base.sees_images)
        return policy._replace(runner=replace(policy.runner, score=engine.score)), engine

    def _base_for(self, context: BuildContext) -> Any:
        """Returns a base model whose modules are new, and whose frozen weights are those that are loaded."""
        if not isinstance(context.recipe.adapter, Lora):  # a saved adapter may change the weights, as PiSSA does
            return load_base(context.recipe, context.models, context.ranks)
        if self._base is None:
            self._base = load_base(context.recipe, context.models, context.ranks)
        else:
            context.observer.note("Going on with the weights that are loaded")
        heads = {weight for head in head_modules(self._base).values() for weight in head.parameters()}
        frozen = {id(weight): weight for weight in self._base.parameters() if weight not in heads}
        return copy.deepcopy(self._base, memo=frozen)
