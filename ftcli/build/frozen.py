"""Loads the models that a run uses and does not train: a teacher, and the reference."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ftcli.build.config import BuildContext
from ftcli.build.model import build_frozen
from ftcli.build.teacher import TeacherBuilder
from ftcli.data.example import Example
from ftcli.model.adapter import can_switch_off, switched_off
from ftcli.recipe.trainers import Gkd
from ftcli.training.reference import (
    ReferenceCache,
    ReferenceLogProbs,
)
from ftcli.training.runner import ModelRunner

_REFERENCE = "trainer.reference"


@dataclass(frozen=True)
class FrozenModels:
    """Loads each of a run's frozen models when it is first needed."""

    context: BuildContext

    @cached_property
    def teacher_builder(self) -> TeacherBuilder | None:
        options = self.context.recipe.trainer
        return TeacherBuilder(self.context, options) if isinstance(options, Gkd) else None

    @property
    def teacher(self) -> ModelRunner | None:
        """Returns the teacher if it runs on the student's micro-batches, whose layout must then suit it too."""
        builder = self.teacher_builder
        return builder.runner if builder and builder.options.top_k is None else None

    @property
    def has_named_reference(self) -> bool:
        """Returns whether the recipe names its reference. Otherwise that is the policy before training."""
        return _REFERENCE in self.context.models.frozen

    def score_ahead(self, cache: ReferenceCache, keep: bool) -> None:
        """Has any named reference compute the scores that `cache` lacks. Unless it is kept, it then leaves memory.

        A stored teacher does the same here. Call it before the policy is loaded.
        """
        if self.teacher_builder:
            self.teacher_builder.prepare(chain(*cache.for_teacher), cache.identity)
        if self.has_named_reference and any(cache.missing()):
            cache.fill(self._kept_reference if keep else self._load_reference())
            gc.collect()

    def live_reference(self, policy: ModelRunner, score: Callable[..., list[NDArray[np.float32]]]) -> ReferenceLogProbs:
        """Returns a function of examples that calls `score(reference, examples)`, at any time during training.

        Under a new adapter that trains nothing else, the reference is the policy with its adapter switched off.
        Otherwise it is a second model, which stays in memory.
        """
        model = policy.scorer.model
        if self.has_named_reference or not can_switch_off(model, self.context.recipe.removable_adapter):
            return partial(score, self._kept_reference)

        def without_adapter(examples: Sequence[Example]) -> list[NDArray[np.float32]]:
            with switched_off(model):
                return score(policy, examples)

        return without_adapter

    @cached_property
    def _kept_reference(self) -> ModelRunner:
        return self._load_reference()

    def _load_reference(self) -> ModelRunner:
        """Loads the reference that the recipe names, or else the policy as it was before training."""
        context = self.context
        info = context.models.frozen.get(_REFERENCE, context.models.base)
        tokens = context.models.merger.tokens
        return build_frozen(info, context.recipe, tokens, context.ranks, context.observer, like_policy=True)
