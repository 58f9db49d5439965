"""Builds the trainer, with the frozen models and rewards that it needs. A new trainer is registered here."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from ftcli.build.agent import build_agent
from ftcli.build.data import Prepared, order_of
from ftcli.build.model import build_frozen
from ftcli.build.rewards import Rewards, build_rewards
from ftcli.data.dataset import CachedDataset, Dataset, FixedDataset, WithSpares
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example
from ftcli.engines.ranks import Ranks
from ftcli.forward.head.readouts import AsSampled
from ftcli.generation.local import LocalGenerator
from ftcli.generation.rollout import Rollouts
from ftcli.generation.types import SamplingParams, TextGenerator
from ftcli.model.adapter import can_switch_off, switched_off
from ftcli.model.base import ModelInfo
from ftcli.observer import Observer
from ftcli.recipe.models import Lora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Dpo, Gkd, Grpo, Kto, Reward, Samples, Sft
from ftcli.rewards.tool_health import ToolHealth
from ftcli.trainers.chord import Expert
from ftcli.trainers.dpo import DpoObjective
from ftcli.trainers.gkd import GkdTrainer
from ftcli.trainers.grpo import GrpoTrainer
from ftcli.trainers.kto import KtoTrainer, Mismatched
from ftcli.trainers.pairs import PairTrainer
from ftcli.trainers.reward import BradleyTerry
from ftcli.trainers.sft import SftTrainer
from ftcli.training.reference import (
    ReferenceCache,
    ReferenceLogProbs,
    ScoreTable,
    WithReference,
    summed_log_probs,
)
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import Trainer


@dataclass(frozen=True)
class TrainerBuilder:
    """Builds the recipe's trainer, and loads the frozen models and rewards that it declares."""

    recipe: Recipe  # with defaults resolved
    prepared: Prepared
    dataset: Dataset
    reference: ReferenceCache
    ranks: Ranks
    observer: Observer
    samples: list[dict[str, Any]]  # for the run folder
    closing: ExitStack

    def trainer(self) -> Callable[[ModelRunner, TextGenerator], Trainer]:
        """Returns a function that makes the trainer from the policy's runner and generator.

        It comes in two stages so that the reference can score the data, and leave memory, before the policy loads.
        """
        options = self.recipe.trainer
        train = self.dataset
        eval_rows = self.prepared.eval or ()
        held_out = FixedDataset(eval_rows)
        match options:
            case Sft():
                return lambda *_: SftTrainer(train, held_out)
            case Dpo():
                objective = partial(DpoObjective, options)
                if not options.needs_reference:
                    return lambda policy, _: PairTrainer(train, held_out, policy, objective)
                scored = self._scored("eval/pairs", eval_rows)
                if self.prepared.train.is_sample:
                    return lambda policy, _: PairTrainer(
                        WithReference(train, self._live_reference(policy, summed_log_probs)), scored, policy, objective
                    )
                pairs = self._scored("train/pairs", self.prepared.train)
                return lambda policy, _: PairTrainer(pairs, scored, policy, objective)
            case Kto():
                cap = self.prepared.merger.cap
                datasets = (
                    self._scored("train/rows", self.prepared.train),
                    self._scored("eval/rows", eval_rows),
                    self._scored("train/mismatched", Mismatched(self.prepared.train, cap)),
                    self._scored("eval/mismatched", Mismatched(eval_rows, cap)),
                )
                return lambda policy, _: KtoTrainer(*datasets, policy, options)
            case Reward():
                return lambda policy, _: PairTrainer(train, held_out, policy, lambda _: BradleyTerry(options.centring))
            case Gkd():
                return partial(self._gkd, options, held_out)
            case Grpo():
                return partial(self._grpo, options, held_out, self.rewards)
            case _:
                assert_never(options)

    @cached_property
    def resident_reference(self) -> ModelRunner:
        """The reference as a second model, for a run that keeps it in memory."""
        return self.load_frozen(
            "trainer.reference" if "trainer.reference" in self.prepared.frozen_models else "base_model"
        )

    @cached_property
    def teacher(self) -> ModelRunner | None:
        """Loaded when it is first asked for."""
        return self.load_frozen("trainer.teacher") if "trainer.teacher" in self.prepared.frozen_models else None

    def load_frozen(self, key: str) -> ModelRunner:
        """The model at a key of the recipe; at base_model, the policy before training."""
        base = self.prepared.base if key == "base_model" else self.prepared.frozen_models[key]
        return self._frozen(base, self.prepared.merger.tokens, like_policy=key != "trainer.teacher")

    def _frozen(self, base: ModelInfo, tokens: Tokens, like_policy: bool = False) -> ModelRunner:
        return build_frozen(base, self.recipe, tokens, self.ranks, self.observer, like_policy)

    def _scored(self, name: str, rows: Sequence[Example]) -> Dataset:
        order = self.prepared.order if name.startswith("train/") else None
        table = self.reference.tables[name] = ScoreTable(rows, order)
        return WithReference(CachedDataset(rows, order) if order else FixedDataset(rows), table)

    @cached_property
    def tool_health(self) -> ToolHealth:
        return ToolHealth(self.observer.warn)

    def _rollouts(self, options: Samples, *models: ModelInfo) -> Rollouts:
        """Samples stop where any of the models would, and hold only ids that all of them know."""
        merger = self.prepared.merger
        stop_ids = {*self.prepared.stop_ids, *(i for base in models for i in base.stop_ids)}
        sizes = {base.text_config.vocab_size for base in models}
        settings = SamplingParams(options.sampling, stop_ids, min(sizes))
        agent = build_agent(self.recipe, merger, self.prepared.tools, self.closing, self.tool_health)
        parts = merger.cap, options.seed, merger.tokens, merger.renderer.replies, agent, self.samples.extend
        ahead_until = self.prepared.rate.total if options.sampling.ahead else 0
        return Rollouts(settings, *parts, ahead_until)

    def _gkd(self, options: Gkd, held_out: Dataset, _: ModelRunner, student: TextGenerator) -> Trainer:
        teacher = self.teacher
        assert teacher is not None
        prepared = self.prepared
        rollouts = self._rollouts(options, prepared.base, prepared.frozen_models["trainer.teacher"])
        return GkdTrainer(self.dataset, held_out, options, rollouts, student, LocalGenerator(teacher), teacher.head)

    @cached_property
    def rewards(self) -> Rewards:
        """All of grpo's, loaded and ready."""
        return build_rewards(self.prepared, self.ranks, self.observer, self.closing, self._frozen)

    def _grpo(
        self, options: Grpo, held_out: Dataset, rewards: Rewards, runner: ModelRunner, generator: TextGenerator
    ) -> Trainer:
        prepared = self.prepared
        expert = None
        if options.chord and prepared.expert is not None:
            order = order_of(prepared.expert, self.recipe, options.chord.batch_size or options.batch_size)
            expert = Expert(options.chord, CachedDataset(prepared.expert, order))
        log_probs = partial(ModelRunner.log_probs, readout=AsSampled(options.sampling))
        per_token = {"reference": self._live_reference(runner, log_probs)} if options.beta else {}
        if options.server_options and options.updates > 1:  # the ratios are to the policy's probabilities, not vLLM's
            per_token["drawn"] = partial(log_probs, runner)
        assert isinstance(self.dataset, WithSpares)
        rollouts = self._rollouts(options, prepared.base)
        return GrpoTrainer(
            self.dataset, held_out, options, rollouts, generator, rewards, per_token, expert, self.observer.warn
        )

    def _live_reference(
        self, policy: ModelRunner, score: Callable[..., list[NDArray[np.float32]]]
    ) -> ReferenceLogProbs:
        """Under a new adapter that trains nothing else, the reference is already in memory."""
        model = policy.scorer.model
        is_named = "trainer.reference" in self.prepared.frozen_models
        if is_named or not (isinstance(self.recipe.adapter, Lora) and can_switch_off(model)):
            return partial(score, self.resident_reference)

        def without_adapter(examples: Sequence[Example]) -> list[NDArray[np.float32]]:
            with switched_off(model):
                return score(policy, examples)

        return without_adapter
