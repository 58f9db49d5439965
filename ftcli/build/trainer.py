"""Builds the trainer, with the frozen models and rewards that it needs. A new trainer is registered here."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from ftcli.build.data import Prepared, order_of
from ftcli.build.model import build_frozen
from ftcli.build.tokenizer import reward_example, reward_merger
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example
from ftcli.engines.ranks import Ranks
from ftcli.errors import RunError
from ftcli.forward.readouts import AsSampled
from ftcli.model.adapter import can_switch_off, switched_off
from ftcli.model.base import Base
from ftcli.observer import Observer
from ftcli.recipe.models import Lora
from ftcli.recipe.rewards import reward_names
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Dpo, Gkd, Grpo, Kto, Reward, Samples, Sft
from ftcli.rewards.pool import RewardInput, RewardPool, RewardScores, computed_rewards
from ftcli.sampling.sampler import Settings
from ftcli.trainers.base import Trainer
from ftcli.trainers.chord import Expert
from ftcli.trainers.dpo import DpoObjective
from ftcli.trainers.gkd import GkdTrainer
from ftcli.trainers.grpo import GrpoTrainer
from ftcli.trainers.kto import KtoTrainer, Mismatched
from ftcli.trainers.pairs import PairTrainer
from ftcli.trainers.reward import BradleyTerry
from ftcli.trainers.rollouts import Rollouts
from ftcli.trainers.sft import SftTrainer
from ftcli.training.micro_batches import MicroBatchRunner
from ftcli.training.reference import Reference, Referenced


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

    def trainer(self) -> Callable[[MicroBatchRunner], Trainer]:
        """Returns a function that makes the trainer from the policy's runner.

        It comes in two stages so that the reference can score the data, and leave memory, before the policy loads.
        """
        options = self.recipe.trainer
        order = self.prepared.order
        cap = self.prepared.merger.cap
        train: Sequence[Example] = self.prepared.train
        held_out: Sequence[Example] = self.prepared.eval or []
        match options:
            case Sft():
                return lambda _: SftTrainer(train, held_out, order)
            case Dpo():
                pairs = self._referenced("pairs", train, held_out) if options.needs_reference else (train, held_out)
                return lambda policy: PairTrainer(*pairs, order, policy, partial(DpoObjective, options))
            case Kto():
                rows = self._referenced("rows", train, held_out)
                mismatched = self._referenced("mismatched", Mismatched(train, cap), Mismatched(held_out, cap))
                return lambda policy: KtoTrainer(*rows, *mismatched, order, policy, options)
            case Reward():
                return lambda policy: PairTrainer(
                    train, held_out, order, policy, lambda _: BradleyTerry(options.centring)
                )
            case Gkd():
                return partial(self._gkd, options)
            case Grpo():
                return partial(self._grpo, options, self.reward_pool())
            case _:
                assert_never(options)

    @cached_property
    def teacher(self) -> MicroBatchRunner | None:
        """Loaded when it is first asked for."""
        return self.load_frozen("trainer.teacher") if "trainer.teacher" in self.prepared.frozen_models else None

    def load_frozen(self, key: str) -> MicroBatchRunner:
        """The model at a key of the recipe; at base_model, the policy before training."""
        base = self.prepared.base if key == "base_model" else self.prepared.frozen_models[key]
        return self._frozen(base, self.prepared.merger.tokens, like_policy=key != "trainer.teacher")

    def _frozen(self, base: Base, tokens: Tokens, like_policy: bool = False) -> MicroBatchRunner:
        return build_frozen(base, self.recipe, tokens, self.ranks, self.observer, like_policy)

    def _referenced(
        self, name: str, train: Sequence[Example], held_out: Sequence[Example]
    ) -> tuple[Referenced, Referenced]:
        return self.reference.of(f"train/{name}", train, True), self.reference.of(f"eval/{name}", held_out, False)

    def _rollouts(self, options: Samples, *models: Base) -> Rollouts:
        """Samples stop where any of the models would, and hold only ids that all of them know."""
        merger = self.prepared.merger
        stop_ids = {*self.prepared.stop_ids, *(i for base in models for i in base.stop_ids)}
        sizes = {base.text_config.vocab_size for base in models}
        settings = Settings(options.sampling, stop_ids, min(sizes))
        return Rollouts(settings, merger.cap, options.seed, merger.tokens, merger.renderer.replies, self.samples.extend)

    def _gkd(self, options: Gkd, student: MicroBatchRunner) -> Trainer:
        teacher = self.teacher
        assert teacher is not None
        prepared = self.prepared
        rollouts = self._rollouts(options, prepared.base, prepared.frozen_models["trainer.teacher"])
        data = prepared.train, prepared.eval or (), prepared.order
        return GkdTrainer(*data, options, rollouts, student.sample, teacher.sample, teacher.head)

    def reward_pool(self) -> RewardPool:
        prepared = self.prepared
        rewards = computed_rewards(self.recipe.trainer)
        pool = RewardPool(rewards, prepared.rate.total, prepared.steps_per_epoch, prepared.merger.renderer.replies)
        self.ranks.from_first(self.closing.enter_context(pool).load)
        return pool

    def reward_function(self, pool: RewardPool) -> Callable[[list[RewardInput], int], RewardScores]:
        """Every reward: the pool's, and the models'."""
        prepared = self.prepared
        names = {
            f"trainer.rewards.{index}": name
            for index, name in enumerate(reward_names(self.recipe.trainer.reward_specs))
        }
        models = {names[key]: self._reward_model(base) for key, base in prepared.frozen_models.items() if key in names}

        def score(entries: list[RewardInput], step: int) -> RewardScores:
            scores = self.ranks.from_first(lambda: pool.score(entries, step))
            return scores._replace(values=scores.values | {name: model(entries) for name, model in models.items()})

        return score

    def _grpo(self, options: Grpo, pool: RewardPool, policy: MicroBatchRunner) -> Trainer:
        prepared = self.prepared
        score = self.reward_function(pool)
        expert = None
        if options.chord and prepared.expert is not None:
            order = order_of(prepared.expert, self.recipe, options.chord.batch_size or options.batch_size)
            expert = Expert(options.chord, prepared.expert, order)
        reference = self._reference_per_token(options, policy) if options.beta else None
        data = (prepared.train, prepared.eval, prepared.order)
        rollouts = self._rollouts(options, prepared.base)
        return GrpoTrainer(*data, options, rollouts, policy.sample, score, reference, expert, self.observer.warn)

    def _reference_per_token(
        self, options: Grpo, policy: MicroBatchRunner
    ) -> Callable[[Sequence[Example]], list[NDArray[np.float32]]]:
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

    def _reward_model(self, base: Base) -> Callable[[list[RewardInput]], list[float | None]]:
        merger = reward_merger(base)
        runner = self._frozen(base, merger.tokens)

        def rewards(entries: list[RewardInput]) -> list[float | None]:
            examples = [reward_example(merger, base, e.source, e.messages, e.reply.output or "") for e in entries]
            if over := [e.source for e in examples if merger.cap and len(e.sequences[0]) > merger.cap]:
                cause = (
                    f"{base.key}: a sample of {over[0]} is longer than the reward model's context of {merger.cap:,}."
                )
                raise RunError(f"{cause}\n  Lower preprocessing.global_max_sequence_length.")
            if not np.isfinite(values := runner.totals(examples)).all():
                raise RunError(f"{base.key}: {base.spec.name} gave a reward that is not finite.\n  Use bf16 or fp32.")
            return list(values.tolist())

        return rewards
