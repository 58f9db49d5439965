"""Group-relative policy optimisation.

Per token, with A the sample's advantage, r the ratio of its probability now to that when it was drawn, and d the
reference's log-probability less the policy's:

    -min(r A, clip(r, 1 - clip_low, 1 + clip_high) A) + beta r (exp(d) - d - 1)

`dapo` divides the sum by the step's sampled tokens, `dr_grpo` by its samples times max_new_tokens, and `grpo` averages
each sample first. A sample that would add nothing counts in the divisor, and is not computed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftcli.data.cache.order import Order
from ftcli.data.cache.splits import Split
from ftcli.data.example import Example
from ftcli.data.packing import Batch
from ftcli.errors import RunError
from ftcli.forward.readouts import AsSampled
from ftcli.forward.scorer import Score, sequence_totals
from ftcli.forward.transfer import on_device
from ftcli.recipe.rewards import reward_names
from ftcli.recipe.trainers import Grpo, GrpoLoss, Ratio, Scaling
from ftcli.rewards.pool import RewardInput, RewardScores
from ftcli.trainers.base import Sampler, Term, column
from ftcli.trainers.chord import Expert
from ftcli.trainers.rollouts import EVALUATION, Drawn, Rollouts, sample_metrics

_PATIENCE = 10  # sets of samples in a row with no signal, before a warning
Table = NDArray[np.float64]  # [groups, samples]


@dataclass(frozen=True)
class PolicyGradient:
    """The clipped policy-gradient loss, with any KL from the reference."""

    options: Grpo
    samples: int
    tokens: int  # sampled, without those that are masked
    logged: dict[str, float]
    fresh: bool = True  # the policy is still the one that drew the samples

    def count(self, examples: Sequence[Example]) -> float:
        longest = self.samples * self.options.sampling.max_new_tokens
        return {GrpoLoss.GRPO: self.samples, GrpoLoss.DAPO: self.tokens, GrpoLoss.DR_GRPO: longest}[
            self.options.loss
        ] or 1

    def sums(self, score: Score, batch: Batch) -> dict[str, Tensor]:
        options = self.options
        scores = score(batch, AsSampled(self.options.sampling))
        log_probs = scores.log_probs
        owner = on_device(batch.targets.sequence, scores.weights.device)
        lengths = on_device([sequence.targets for sequence in batch.sequences], log_probs.device, log_probs.dtype)
        log_ratios = log_probs - (log_probs.detach() if self.fresh else _per_token(batch, "drawn", log_probs))
        ratios = log_ratios.exp()
        if options.ratio == Ratio.SEQUENCE:
            ratios = (sequence_totals(scores._replace(log_probs=log_ratios), batch) / lengths).exp()[owner]
        advantage = column(batch, "advantage", log_probs)[owner]
        gain = ratios * advantage
        clipped = ratios.clamp(1 - options.clip_low, 1 + options.clip_high) * advantage
        losses = -torch.minimum(gain, clipped)
        sums = {"clip_fraction": (clipped < gain).sum()}
        if options.beta:
            gap = _per_token(batch, "reference", log_probs) - log_probs
            kl = (torch.expm1(gap) - gap) * log_ratios.exp()
            losses = losses + options.beta * kl
            sums["kl"] = kl.sum()
        return sums | {"loss": (losses / lengths[owner] if options.loss == GrpoLoss.GRPO else losses).sum()}

    def report(self, means: dict[str, float], training: bool) -> dict[str, float]:
        if not training:
            return {"loss": 0.0 - self.logged["reward"], **self.logged}
        per_token = ["clip_fraction", *["kl"] * bool(self.options.beta)]
        shares = {name: means.get(name, 0.0) * self.count(()) / max(1, self.tokens) for name in per_token}
        return {"loss": means.get("loss", 0.0), **self.logged, **shares}


def _per_token(batch: Batch, name: str, like: Tensor) -> Tensor:
    values = np.concatenate([sequence.columns[name] for sequence in batch.sequences])
    return on_device(values[batch.targets.order], like.device, like.dtype)


@dataclass
class GrpoTrainer:
    """Samples a group for each prompt, rewards the samples, and trains on their advantages."""

    train: Split
    held_out: Split | None
    order: Order
    options: Grpo
    rollouts: Rollouts
    sampler: Sampler
    score_rewards: Callable[[list[RewardInput], int], RewardScores]
    reference: Callable[[Sequence[Example]], list[NDArray[np.float32]]] | None  # each target's log-probability
    expert: Expert | None
    warn: Callable[[str], None]
    _current: Term = field(init=False)
    _without_signal: int = 0

    def plan(self, step: int) -> list[Term]:
        """A checkpoint never falls between the updates on one set of samples, so that set need not be saved."""
        batch, update = divmod(step - 1, self.options.updates)
        if not update:
            self._current = self._rollout(self.order.rows_of(batch + 1), step)
        objective = self._current.objective
        assert isinstance(objective, PolicyGradient)
        term = Term(replace(objective, fresh=not update), self._current.examples)
        return self.expert.mixed(term, step) if self.expert else [term]

    def evaluation(self, step: int) -> Term | None:
        """One sample of each prompt, and no loss to compute."""
        if self.held_out is None:
            return None
        drawn = self.rollouts.draw(self.sampler, range(len(self.held_out)), self.held_out, EVALUATION, 1)
        rewards, logged = self._rewards(self.held_out, drawn, step, len(drawn))  # what is missing is the mean of all
        if np.isnan(rewards).all():
            raise RunError("Every reward gave None for every evaluation row.\n  Check them with `ftcli preprocess`.")
        self.rollouts.show(drawn, reward=_listed(rewards))
        return Term(PolicyGradient(self.options, 0, 0, logged), [])

    def _rollout(self, rows: list[int], step: int) -> Term:
        options = self.options
        drawn = self.rollouts.draw(self.sampler, rows, self.train, step, options.group_size)
        rewards, logged = self._rewards(self.train, drawn, step - 1, options.group_size)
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
        sequences = [
            (one, one.example.sequences[0].having(advantage=lead, drawn=one.sample.log_probs))
            for one, lead in kept
            if lead or options.beta
        ]
        examples = [Example(one.example.source, (sequence,)) for one, sequence in sequences]
        if self.reference:
            pairs = zip(examples, self.reference(examples), strict=True)
            examples = [Example(e.source, (e.sequences[0].having(reference=values),)) for e, values in pairs]
        logged["no_signal"] = float((leads == 0).all(1).mean())
        return Term(PolicyGradient(options, len(drawn), sum(len(one.sample.ids) for one, _ in kept), logged), examples)

    def _rewards(self, data: Split, drawn: list[Drawn], step: int, group: int) -> tuple[Table, dict[str, float]]:
        notes = {row: data.note(row) for row in {one.row for one in drawn}}
        entries = [entry_of(one, notes[one.row]) for one in drawn]
        scores = self.score_rewards(entries, step)
        names = reward_names(self.options.rewards)
        tables = [np.array(scores.values[name], np.float64).reshape(-1, group) for name in names]
        rewards = combined([one.weight * table for one, table in zip(self.options.rewards, tables, strict=True)])
        given = rewards[~np.isnan(rewards)] if not np.isnan(rewards).all() else np.zeros(1)
        each = {
            f"reward/{n}": float(np.nanmean(t)) for n, t in zip(names, tables, strict=True) if not np.isnan(t).all()
        }
        overall = {
            "reward": float(given.mean()),
            "reward_std": float(given.std()),
            "unrewarded": float(np.isnan(rewards).mean()),
        }
        return rewards, overall | each | scores.logged | sample_metrics(drawn)

    def _watch(self, has_signal: bool, step: int) -> None:
        self._without_signal = 0 if has_signal else self._without_signal + 1
        if self._without_signal == _PATIENCE:
            cause = (
                f"Step {step}: in {_PATIENCE} batches in a row, no group had a better and a worse sample to train on"
            )
            self.warn(f"{cause}. See samples.jsonl: the task may be too hard or easy, or max_new_tokens too low")


def entry_of(drawn: Drawn, note: dict[str, Any]) -> RewardInput:
    """`note` is what the store has of the sample's row."""
    return RewardInput(drawn.example.source, **note, text=drawn.text, ids=drawn.sample.ids, reply=drawn.reply)


def _listed(table: Table) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in table.flat]


def _means(values: Table) -> Table:
    """Of what each group has; 0 if it has nothing."""
    means: Table = np.nansum(values, 1, keepdims=True) / np.maximum(1, (~np.isnan(values)).sum(1, keepdims=True))
    return means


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
