"""Group-relative policy optimisation gives each prompt a group of rollouts, and makes the better ones likelier.

This file goes from prompts to advantages. The loss is in policy_gradient.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ftcli.data.dataset import Dataset, WithSpares
from ftcli.data.example import Example, TokenSequence, one_by_one
from ftcli.errors import RunError
from ftcli.generation.rollout import EVALUATION, Rollout, RolloutRequest, Rollouts, sample_metrics
from ftcli.generation.routes import share_routes
from ftcli.generation.types import TextGenerator
from ftcli.recipe.rewards import Reward, reward_names
from ftcli.recipe.trainers import Grpo, Ratio, Scaling
from ftcli.rewards.pool import RewardInput, RewardScores
from ftcli.trainers.chord import Expert, mu_at
from ftcli.trainers.policy_gradient import PolicyGradient
from ftcli.training.trainer import Term

_PATIENCE = 10  # sets of samples in a row with no signal, before a warning
Table = NDArray[np.float64]  # [groups, samples]
ScoreRewards = Callable[[list[RewardInput], int, int], RewardScores]  # from entries, the step and the size of a group
PerToken = Callable[[Sequence[Example]], list[NDArray[np.float32]]]  # each sequence's targets' log-probabilities


class Rewarded(NamedTuple):
    """This holds rollouts with their rewards, and the metrics of both."""

    rollouts: list[Rollout]
    rewards: Table
    logged: dict[str, float]


@dataclass
class GrpoTrainer:
    """This trainer samples a group for each prompt, rewards the samples, and trains on their advantages."""

    train: WithSpares
    held_out: Dataset
    options: Grpo
    rollouts: Rollouts
    generator: TextGenerator
    score_rewards: ScoreRewards
    per_token: dict[str, PerToken]  # columns that the loss needs computed before the updates, by name
    expert: Expert | None
    warn: Callable[[str], None]
    device: torch.device
    _current: Term = field(init=False)
    _without_signal: int = 0

    def plan(self, step: int) -> list[Term]:
        """Returns the step's terms, from a new set of rollouts at every `updates` steps.

        A checkpoint never falls between the updates on one set, so that set need not be saved.
        """
        update = (step - 1) % self.options.updates
        if not update:
            for later in self.rollouts.steps_to_start(step):
                self.rollouts.start_ahead(self.generator, self._request(later), step - 1)
            rewarded = self._rewarded(self._request(step), step - 1)
            self._current = self._term(self._resampled(rewarded, step), step)
        objective = self._current.objective
        assert isinstance(objective, PolicyGradient)
        term = Term(replace(objective, fresh=not update), self._current.examples)
        if self.expert:
            return self.expert.mixed(term, step)
        return [term]

    def evaluation(self, step: int) -> Term | None:
        """Rewards one rollout of each held-out prompt. The term carries their metrics, and has nothing to score."""
        prompts = self.held_out.examples(step)
        if not prompts:
            return None
        self.rollouts.wait_for_started()
        rollouts, rewards, logged = self._rewarded(RolloutRequest(prompts, EVALUATION, 1), step)
        if np.isnan(rewards).all():
            raise RunError("Every reward gave None for every evaluation row.\n  Check them with `ftcli preprocess`.")
        self.rollouts.show(rollouts, reward=_listed(rewards))
        return Term(PolicyGradient(self.options, 0, 0, logged), [])

    def _request(self, step: int) -> RolloutRequest:
        return RolloutRequest(self.train.examples(step), step, self.options.group_size)

    def _rewarded(self, request: RolloutRequest, steps_taken: int) -> Rewarded:
        """Generates the rollouts, and has them rewarded."""
        rollouts = self.rollouts.generate(self.generator, request, steps_taken)
        if self.rollouts.agent:
            self.rollouts.agent.require_fit_to_train()
        entries = [RewardInput.of(r.example, r.text, r.sample.ids, r.reply, r.transcript) for r in rollouts]
        scores = self.score_rewards(entries, steps_taken, request.samples)
        # A missing reward counts as its group's mean. An evaluation has one rollout a prompt, so is a single group.
        group = len(rollouts) if request.step == EVALUATION else request.samples
        tables = {name: np.array(values, np.float64).reshape(-1, group) for name, values in scores.values.items()}
        rewards = total_reward(self.options.rewards, tables)
        logged = _reward_metrics(rewards, tables) | scores.logged | sample_metrics(rollouts) | self.generator.metrics()
        return Rewarded(rollouts, rewards, logged)

    def _resampled(self, first: Rewarded, step: int) -> Rewarded:
        """Replaces the groups whose rewards are all equal with other prompts' groups, as DAPO's dynamic sampling does.

        Those prompts come from a separate shuffle, so the steps' rows stay a function of the seed and the step. The
        metrics stay those of the step's first prompts.
        """
        if not self.options.resample:
            return first
        size = self.options.group_size
        rollouts = list(first.rollouts)
        rewards = first.rewards.copy()
        replaced = 0
        for attempt, spares in enumerate(self.train.spare_batches(step), 1):
            tied = np.flatnonzero((advantages(rewards, Scaling.NONE) == 0).all(1))
            prompts = spares[: len(tied)]
            if not prompts:
                break
            fresh = self._rewarded(RolloutRequest(prompts, step, size, attempt), step - 1)
            for index, group in enumerate(tied[: len(prompts)]):
                rollouts[group * size : (group + 1) * size] = fresh.rollouts[index * size : (index + 1) * size]
                rewards[group] = fresh.rewards[index]
            replaced += len(prompts)
        return Rewarded(rollouts, rewards, first.logged | {"resampled": replaced})

    def _term(self, rewarded: Rewarded, step: int) -> Term:
        """Turns rewards into advantages, and returns the term that trains on them."""
        options = self.options
        rollouts, rewards, logged = rewarded
        if np.isnan(rewards).all():
            self.warn(f"Step {step}: every reward gave None for every sample, so reward is logged as 0")
        table = advantages(rewards, options.scale_rewards)
        self.rollouts.show(rollouts, reward=_listed(rewards), advantage=_listed(table))
        kept = [
            (rollout, advantage)
            for rollout, advantage in zip(rollouts, table.flat, strict=True)
            if rollout.sample.stopped or not (options.mask_cut_off or rollout.has_failed)
        ]
        is_imitating = self.expert is not None and mu_at(self.expert.options, step) > 0.5
        self._watch_signal(is_imitating or any(advantage for _, advantage in kept), step)
        # Without an advantage or a KL term, a rollout adds nothing to the gradient, and is not computed.
        examples = [_for_training(rollout, advantage) for rollout, advantage in kept if advantage or options.beta]
        if options.replay_routing:
            share_routes([rollout.example for rollout in rollouts])
        if options.ratio == Ratio.TOKEN:  # a rollout with many branches then need not fit in one pass
            examples = one_by_one(examples)
        for name, compute in self.per_token.items():
            scored = examples if name == "before" else _without_columns(examples)  # a reference routes by itself
            examples = _with_column(examples, name, compute(scored))
        tokens = sum(len(rollout.sample.ids) for rollout, _ in kept)
        logged = logged | {"no_signal": float((table == 0).all(1).mean())} | self.rollouts.staleness(rollouts, step - 1)
        samples = sum(not rollout.has_failed for rollout in rollouts)
        return Term(PolicyGradient(options, samples, tokens, logged, device=self.device), examples)

    def _watch_signal(self, has_signal: bool, step: int) -> None:
        """Warns when many batches in a row have had nothing to learn from."""
        self._without_signal = 0 if has_signal else self._without_signal + 1
        if self._without_signal == _PATIENCE:
            cause = (
                f"Step {step}: in {_PATIENCE} batches in a row, no group had samples with different rewards, so there "
                "was nothing to learn from"
            )
            self.warn(f"{cause}. See samples.jsonl: the task may be too hard or easy, or max_new_tokens too low")


def _reward_metrics(rewards: Table, tables: dict[str, Table]) -> dict[str, float]:
    given = rewards[~np.isnan(rewards)]
    if not given.size:
        given = np.zeros(1)
    metrics = {
        "reward": float(given.mean()),
        "reward_std": float(given.std()),
        "unrewarded": float(np.isnan(rewards).mean()),
    }
    for name, table in tables.items():
        if not np.isnan(table).all():
            metrics[f"reward/{name}"] = float(np.nanmean(table))
    return metrics


def _for_training(rollout: Rollout, advantage: float) -> Example:
    """Returns the rollout with the columns that the loss reads, besides the sampler's."""
    length = len(rollout.sample.ids)
    sequences = tuple(sequence.having(advantage=advantage, length=length) for sequence in rollout.example.sequences)
    return Example(rollout.example.source, sequences)


def _without_columns(examples: list[Example]) -> list[Example]:
    return [
        Example(example.source, tuple(TokenSequence(sequence.ids, sequence.weights) for sequence in example.sequences))
        for example in examples
    ]


def _with_column(examples: list[Example], name: str, values: Sequence[NDArray[Any]]) -> list[Example]:
    """Returns the examples with another column. `values` has an array for each of their sequences."""
    remaining = iter(values)
    return [
        Example(example.source, tuple(sequence.having(**{name: next(remaining)}) for sequence in example.sequences))
        for example in examples
    ]


def _listed(table: Table) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in table.flat]


def _group_means(values: Table) -> Table:
    """Returns the mean of the values that each group has, or 0 if it has none, [groups, 1]."""
    means: Table = np.nansum(values, 1, keepdims=True) / np.maximum(1, (~np.isnan(values)).sum(1, keepdims=True))
    return means


def total_reward(specs: list[Reward], tables: dict[str, Table]) -> Table:
    """Returns the weighted sum of the named rewards. An environment's reward has a weight of 1."""
    weights = {name: spec.weight for name, spec in zip(reward_names(specs), specs, strict=True)}
    return combined([weights.get(name, 1) * table for name, table in tables.items()])


def combined(weighted: list[Table]) -> Table:
    """Returns the sum of tables of rewards, in which NaN means missing.

    A missing reward counts as its group's mean, which favours nobody. A rollout that has no reward at all gets NaN.
    """
    total = np.sum([np.where(np.isnan(values), _group_means(values), values) for values in weighted], 0)
    return np.where(np.isnan(weighted).all(0), np.nan, total)


def advantages(rewards: Table, scaling: Scaling) -> Table:
    """Returns each reward less its group's mean, divided by the standard deviation that `scaling` names.

    It is exactly 0 throughout a group whose rewards are equal to rounding, and for a rollout that has no reward.
    """
    centred = np.nan_to_num(rewards - _group_means(rewards))
    counts = (~np.isnan(rewards)).sum(1, keepdims=True)
    centred[np.abs(centred) <= 1e-12 * np.nan_to_num(np.abs(rewards)).max(1, keepdims=True)] = 0
    if scaling == Scaling.NONE or counts.sum() < 2:
        return centred
    if scaling == Scaling.GROUP:
        deviation = np.sqrt((centred**2).sum(1, keepdims=True) / np.maximum(1, counts - 1))
    else:
        deviation = np.nanstd(rewards, ddof=1)
    scaled: Table = centred / (deviation + 1e-4)
    return scaled
