"""Keeps what one run has built for the next run in the same process, as a sweep does for its trials.

    If the next run differs only in...   it takes over
    the optimizer                        the model with its adapter, checked and compiled
    the adapter, or that too             the frozen weights

It also takes over the reference's scores, if it would compute them with the same arithmetic. A run that tunes every
weight leaves only those scores.
"""

import copy
import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ftcli.build.config import BuildContext
from ftcli.build.model import load_base
from ftcli.build.policy import Policy
from ftcli.build.runner import build_engine
from ftcli.engines.base import Engine
from ftcli.model.structure import head_modules
from ftcli.recipe.models import Lora
from ftcli.recipe.schema import Recipe
from ftcli.runs.folder import RunFolder
from ftcli.runs.state import Identity

_SCALE_KEYS = {"r", "alpha", "rslora", "lora_plus"}  # of an adapter. They do not change what it computes at step 0


def _settings(recipe: Recipe, adapter_keys: Collection[str] | Literal[True]) -> str:
    """Returns the recipe as text, without its optimizer, its folder and these keys of its adapter, or all of them."""
    left_out: Any = {"optimizer": True, "output_dir": True, "adapter": adapter_keys}
    return repr(recipe.model_dump(exclude=left_out))


@dataclass
class Reusable:
    """What the earlier runs of this process have left. Each part is used only by a run that would build the same."""

    _shared_settings: Any = None  # of the runs that everything here is from
    _base: Any = None  # with no adapter
    _policy: Policy | None = None
    _policy_settings: str = ""
    _first_weights: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each that trains, and its first value
    _scored_in: dict[str, RunFolder] = field(default_factory=dict)  # by the settings that decide the reference's scores

    @property
    def has_weights(self) -> bool:
        return self._base is not None or self._policy is not None

    def release_weights(self) -> None:
        """Frees the memory of every earlier run's model."""
        self._base = None
        self._release_policy()

    def _release_policy(self) -> None:
        self._policy = None
        self._first_weights = []
        gc.collect()
        torch.compiler.reset()  # or each new adapter would count towards torch's limit on compiling a layer again

    def keep_only_for(self, identity: Identity) -> None:
        """Lets go of all that this run cannot use. Call it before the run's memory is planned."""
        recipe = identity.recipe
        settings = [_settings(recipe, True), recipe.has_fp32_weights, type(recipe.adapter)]
        settings += [identity.fingerprints, identity.tokens]
        if settings != self._shared_settings:
            self._shared_settings = settings
            self._scored_in = {}
            self.release_weights()

    def run_with_same_reference(self, recipe: Recipe, folder: RunFolder) -> RunFolder | None:
        """Returns an earlier run whose reference gave the scores that this run's would, and notes this run's folder."""
        settings = _settings(recipe, _SCALE_KEYS)
        earlier = self._scored_in.get(settings)
        self._scored_in[settings] = folder
        return earlier

    def policy(self, context: BuildContext, build: Callable[[Any], tuple[Policy, Engine]]) -> tuple[Policy, Engine]:
        """Returns the policy at step 0, and a new engine. `build` makes both from a loaded base model."""
        recipe = context.recipe
        # Sharding replaces the weights, and quantize_for rounds them anew for each adapter.
        if not recipe.removable_adapter or recipe.engine.type != "ddp" or context.ranks.size > 1:
            self.release_weights()
            return build(load_base(recipe, context.models, context.ranks))
        settings = _settings(recipe, {"lora_plus"})
        if self._policy and settings == self._policy_settings:
            context.observer.note("Going on with the model that is loaded and checked")
            return self._restarted(self._policy, context)

        self._release_policy()
        policy, engine = build(self._base_for(context))
        self._policy = policy._replace(runner=replace(policy.runner, score=policy.runner.scorer))  # without the engine
        self._policy_settings = settings
        self._first_weights = [(weight, weight.detach().to("cpu", copy=True)) for weight in engine.trained.values()]
        return policy, engine

    def _restarted(self, policy: Policy, context: BuildContext) -> tuple[Policy, Engine]:
        gc.collect()  # the earlier run's optimizer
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
