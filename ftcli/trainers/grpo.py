"""Group-relative policy optimisation: each prompt gets a group of rollouts, and the better ones are made likelier.

This file goes from prompts to advantages. The loss is in policy_gradient.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcli.data.dataset import Dataset, WithSpares
from ftcli.data.example import Example
from ftcli.errors import RunError
from ftcli.generation.rollout import EVALUATION, Rollout, RolloutRequest, Rollouts, sample_metrics
from ftcli.generation.types import TextGenerator
from ftcli.recipe.rewards import Reward, reward_names
from ftcli.recipe.trainers import Grpo, Scaling
from ftcli.rewards.pool import RewardInput, RewardScores
from ftcli.trainers.chord import Expert
from ftcli.trainers.policy_gradient import PolicyGradient
from ftcli.training.trainer import Term

_PATIENCE = 10  # sets of samples in a row with no signal, before a warning
Table = NDArray[np.float64]  # [groups, samples]
ScoreRewards = Callable[[list[RewardInput], int, int], RewardScores]  # from entries, the step and the size of a group
PerToken = Callable[[Sequence[Example]], list[NDArray[np.float32]]]  # each sequence's targets' log-probabilities


class Rewarded(NamedTuple):
    """Rollouts with their rewards."""

    drawn: list[Rollout]
    rewards: Table
    logged: dict[str, float]


@dataclass
class GrpoTrainer:
    """Samples a group for each prompt, rewards the samples, and trains on their advantages."""

    train: WithSpares
    held_out: Dataset
    options: Grpo
    rollouts: Rollouts
    generator: TextGenerator
    score_rewards: ScoreRewards
    per_token: dict[str, PerToken]  # columns that the loss needs computed before the updates, by name
    expert: Expert | None
    warn: Callable[[str], None]
    _current: Term = field(init=False)
    _without_signal: int = 0

    def plan(self, step: int) -> list[Term]:
        """A checkpoint never falls between the updates on one set of samples, so that set need not be saved."""
        update = (step - 1) % self.options.updates
        if not update:
            rewarded = self._rewarded(self._ask(step), step - 1)
            self._current = self._term(self._with_signal(rewarded, step), step)
            self.rollouts.start_ahead(self.generator, self._ask(step + 1))
        objective = self._current.objective
        assert isinstance(objective, PolicyGradient)
        term = Term(replace(objective, fresh=not update), self._current.examples)
        return self.expert.mixed(term, step) if self.expert else [term]

    def evaluation(self, step: int) -> Term | None:
        """One sample of each prompt, and no loss to compute."""
        prompts = self.held_out.examples(step)
        if not prompts:
            return None
        self.rollouts.wait_for_started()
        drawn, rewards, logged = self._rewarded(RolloutRequest(prompts, EVALUATION, 1), step)
        if np.isnan(rewards).all():
            raise RunError("Every reward gave None for every evaluation row.\n  Check them with `ftcli preprocess`.")
        self.rollouts.show(drawn, reward=_listed(rewards))
        return Term(PolicyGradient(self.options, 0, 0, logged), [])

    def _ask(self, step: int) -> RolloutRequest:
        return RolloutRequest(self.train.examples(step), step, self.options.group_size)

    def _rewarded(self, ask: RolloutRequest, steps_taken: int) -> Rewarded:
        drawn = self.rollouts.generate(self.generator, ask, steps_taken)
        if self.rollouts.agent:
            self.rollouts.agent.health.require_working_tools()
        entries = [RewardInput.of(r.example, r.text, r.sample.ids, r.reply, r.transcript) for r in drawn]
        scores = self.score_rewards(entries, steps_taken, ask.samples)
        group = len(drawn) if ask.step == EVALUATION else ask.samples  # what is missing is the mean of this many
        tables = {name: np.array(values, np.float64).reshape(-1, group) for name, values in scores.values.items()}
        rewards = total_reward(self.options.rewards, tables)
        given = rewards[~np.isnan(rewards)] if not np.isnan(rewards).all() else np.zeros(1)
        each = {f"reward/{name}": float(np.nanmean(one)) for name, one in tables.items() if not np.isnan(one).all()}
        overall = {
            "reward": float(given.mean()),
            "reward_std": float(given.std()),
            "unrewarded": float(np.isnan(rewards).mean()),
        }
        return Rewarded(
            drawn, rewards, overall | each | scores.logged | sample_metrics(drawn) | self.generator.metrics()
        )

    def _with_signal(self, first: Rewarded, step: int) -> Rewarded:
        """Dynamic sampling, as in DAPO: groups whose rewards are all equal make way for other prompts' groups.

        Those prompts come from a shuffle of their own, so the steps' rows stay a function of the seed and the step. The
        metrics stay those of the step's own prompts.
        """
        size = self.options.group_size
        drawn, rewards = list(first.drawn), first.rewards.copy()
        replaced = 0
        for attempt, spares in enumerate(self.train.spare_batches(step), 1):
            empty = np.flatnonzero((advantages(rewards, Scaling.NONE) == 0).all(1))
            prompts = spares[: len(empty)]
            if not prompts:
                break
            fresh = self._rewarded(RolloutRequest(prompts, step, size, attempt), step - 1)
            for index, group in enumerate(empty[: len(prompts)]):
                drawn[group * size : (group + 1) * size] = fresh.drawn[index * size : (index + 1) * size]
                rewards[group] = fresh.rewards[index]
            replaced += len(prompts)
        return Rewarded(drawn, rewards, first.logged | ({"resampled": replaced} if self.options.resample else {}))

    def _term(self, rewarded: Rewarded, step: int) -> Term:
        options = self.options
        drawn, rewards, logged = rewarded
        if np.isnan(rewards).all():
            self.warn(f"Step {step}: every reward gave None for every sample, so reward is logged as 0")
        leads = advantages(rewards, options.scale_rewards)
        self.rollouts.show(drawn, reward=_listed(rewards), advantage=_listed(leads))
        kept = [
            (one, lead)
            for one, lead in zip(drawn, leads.flat, strict=True)
            if one.sample.stopped or not options.mask_cut_off
        ]
        self._watch(any(lead for _, lead in kept), step)
        drawn_by = "served" if options.server_options else "drawn"
        examples = [_for_training(one, lead, drawn_by) for one, lead in kept if lead or options.beta]
        for name, compute in self.per_token.items():
            examples = _having(examples, name, compute(examples))
        logged = logged | {"no_signal": float((leads == 0).all(1).mean())}
        return Term(PolicyGradient(options, len(drawn), sum(len(one.sample.ids) for one, _ in kept), logged), examples)

    def _watch(self, has_signal: bool, step: int) -> None:
        self._without_signal = 0 if has_signal else self._without_signal + 1
        if self._without_signal == _PATIENCE:
            cause = (
                f"Step {step}: in {_PATIENCE} batches in a row, no group had a better and a worse sample to train on"
            )
            self.warn(f"{cause}. See samples.jsonl: the task may be too hard or easy, or max_new_tokens too low")


def _for_training(drawn: Rollout, advantage: float, drawn_by: str) -> Example:
    """With the columns that the loss reads. `drawn_by` names that of the sampler's log-probabilities."""
    sequences = tuple(one.having(advantage=advantage, length=len(drawn.sample.ids)) for one in drawn.example.sequences)
    parts = np.split(np.array(drawn.sample.log_probs), np.cumsum([one.targets for one in sequences])[:-1])
    return _having([Example(drawn.example.source, sequences)], drawn_by, parts)[0]


def _having(examples: list[Example], name: str, values: Sequence[NDArray[Any]]) -> list[Example]:
    """`values` has an array for each of their sequences."""
    each = iter(values)
    return [Example(e.source, tuple(one.having(**{name: next(each)}) for one in e.sequences)) for e in examples]


def _listed(table: Table) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in table.flat]


def _means(values: Table) -> Table:
    """Of what each group has; 0 if it has nothing."""
    means: Table = np.nansum(values, 1, keepdims=True) / np.maximum(1, (~np.isnan(values)).sum(1, keepdims=True))
    return means


def total_reward(specs: list[Reward], tables: dict[str, Table]) -> Table:
    """Each reward at its weight. An environment's own has a weight of 1."""
    weights = {name: spec.weight for name, spec in zip(reward_names(specs), specs, strict=True)}
    return combined([weights.get(name, 1) * table for name, table in tables.items()])


def combined(weighted: list[Table]) -> Table:
    """The sum. A missing reward counts as its group's mean, which favours nobody; with none at all, so is the sum."""
    total = np.sum([np.where(np.isnan(values), _means(values), values) for values in weighted], 0)
    return np.where(np.isnan(weighted).all(0), np.nan, total)


def advantages(rewards: Table, scaling: Scaling) -> Table:
    """Exactly 0 throughout a group whose rewards are equal to rounding, and for a sample that has none."""
    centred = np.nan_to_num(rewards - _means(rewards))
    counts = (~np.isnan(rewards)).sum(1, keepdims=True)
    centred[np.abs(centred) <= 1e-12 * np.nan_to_num(np.abs(rewards)).max(1, keepdims=True)] = 0
    if scaling == Scaling.NONE or counts.sum() < 2:
        return centred
    within = np.sqrt((centred**2).sum(1, keepdims=True) / np.maximum(1, counts - 1))
    scaled: Table = centred / ((within if scaling == Scaling.GROUP else np.nanstd(rewards, ddof=1)) + 1e-4)
    return scaled
