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
from ftcli.data.dataset import Order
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
from ftcli.trainers.grpo import GrpoTrainer, PerToken
from ftcli.trainers.kto import KtoTrainer, Mismatched
from ftcli.trainers.pairs import PairTrainer
from ftcli.trainers.reward import BradleyTerry
from ftcli.trainers.sft import SftTrainer
from ftcli.training.reference import Reference, Referenced
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import Trainer


@dataclass(frozen=True)
class TrainerBuilder:
    """Builds the recipe's trainer, and loads the frozen models and rewards that it declares."""

    recipe: Recipe  # with defaults resolved
    prepared: Prepared
    reference: Reference
    ranks: Ranks
    observer: Observer
    samples: list[dict[str, Any]]  # for the run folder
    closing: ExitStack

    def trainer(self) -> Callable[[ModelRunner, TextGenerator], Trainer]:
        """Returns a function that makes the trainer from the policy's runner and generator.

        It comes in two stages so that the reference can score the data, and leave memory, before the policy loads.
        """
        options = self.recipe.trainer
        train, order = self._rows_in_order()
        cap = self.prepared.merger.cap
        held_out: Sequence[Example] = self.prepared.eval or []
        match options:
            case Sft():
                return lambda *_: SftTrainer(train, held_out, order)
            case Dpo():
                pairs = self._referenced("pairs", train, held_out) if options.needs_reference else (train, held_out)
                return lambda policy, _: PairTrainer(*pairs, order, policy, partial(DpoObjective, options))
            case Kto():
                rows = self._referenced("rows", train, held_out)
                mismatched = self._referenced("mismatched", Mismatched(train, cap), Mismatched(held_out, cap))
                return lambda policy, _: KtoTrainer(*rows, *mismatched, order, policy, options)
            case Reward():
                return lambda policy, _: PairTrainer(
                    train, held_out, order, policy, lambda _: BradleyTerry(options.centring)
                )
            case Gkd():
                return partial(self._gkd, options)
            case Grpo():
                return partial(self._grpo, options, self.rewards)
            case _:
                assert_never(options)

    def _rows_in_order(self) -> tuple[Sequence[Example], Order]:
        prepared = self.prepared
        return (prepared.stream, prepared.stream.order) if prepared.stream else (prepared.train, prepared.order)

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

    def _referenced(
        self, name: str, train: Sequence[Example], held_out: Sequence[Example]
    ) -> tuple[Referenced, Referenced]:
        return self.reference.of(f"train/{name}", train, True), self.reference.of(f"eval/{name}", held_out, False)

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

    def _gkd(self, options: Gkd, _: ModelRunner, student: TextGenerator) -> Trainer:
        teacher = self.teacher
        assert teacher is not None
        prepared = self.prepared
        rollouts = self._rollouts(options, prepared.base, prepared.frozen_models["trainer.teacher"])
        train, order = self._rows_in_order()
        return GkdTrainer(
            train, prepared.eval or (), order, options, rollouts, student, LocalGenerator(teacher), teacher.head
        )

    @cached_property
    def rewards(self) -> Rewards:
        """All of grpo's, loaded and ready."""
        return build_rewards(self.prepared, self.ranks, self.observer, self.closing, self._frozen)

    def _grpo(self, options: Grpo, rewards: Rewards, runner: ModelRunner, generator: TextGenerator) -> Trainer:
        prepared = self.prepared
        expert = None
        if options.chord and prepared.expert is not None:
            order = order_of(prepared.expert, self.recipe, options.chord.batch_size or options.batch_size)
            expert = Expert(options.chord, prepared.expert, order)
        per_token = {"reference": self._reference_per_token(options, runner)} if options.beta else {}
        if options.server_options and options.updates > 1:  # the ratios are to the policy's probabilities, not vLLM's
            per_token["drawn"] = partial(runner.log_probs, readout=AsSampled(options.sampling))
        data = prepared.train, prepared.eval, prepared.order
        rollouts = self._rollouts(options, prepared.base)
        return GrpoTrainer(*data, options, rollouts, generator, rewards, per_token, expert, self.observer.warn)

    def _reference_per_token(self, options: Grpo, policy: ModelRunner) -> PerToken:
        """Under a new adapter that trains nothing else, the reference is already in memory."""
        readout = AsSampled(options.sampling)
        model = policy.scorer.model
        if options.reference or not (isinstance(self.recipe.adapter, Lora) and can_switch_off(model)):
            return partial(
                self.load_frozen("trainer.reference" if options.reference else "base_model").log_probs, readout=readout
            )

        def without_adapter(examples: Sequence[Example]) -> list[NDArray[np.float32]]:
            with switched_off(model):
                return policy.log_probs(examples, readout)

        return without_adapter
