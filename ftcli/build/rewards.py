"""Builds grpo's rewards: functions, judges, reward models and the environment's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ftcli.build.config import BuildContext
from ftcli.build.model import build_frozen
from ftcli.build.tokenizer import reward_example, reward_merger
from ftcli.engines.ranks import Ranks
from ftcli.errors import RunError
from ftcli.generation.episodes import share_of_rank
from ftcli.metrics.judge import JudgeClient
from ftcli.model.base import ModelInfo
from ftcli.recipe.data import Task
from ftcli.recipe.rewards import Judged, reward_names
from ftcli.rewards.pool import RewardInput, RewardPool, RewardScores, computed_rewards

Values = list[float | None]


@dataclass(frozen=True)
class Rewards:
    """Scores samples by every reward. Functions and judges run on every rank, each on some whole groups."""

    names: list[str]  # in the recipe's order
    pool: RewardPool
    judges: dict[str, JudgeClient]
    models: dict[str, Callable[[list[RewardInput]], Values]]
    environment: str | None  # the name of its reward, if it gives one
    ranks: Ranks

    def __call__(self, entries: list[RewardInput], step: int, group: int) -> RewardScores:
        """A rollout whose environment was lost has no rewards."""
        groups = [entries[start : start + group] for start in range(0, len(entries), group)]
        own = {n: one for n, one in share_of_rank(groups, self.ranks.rank, self.ranks.size).items() if not one.is_lost}
        scores = self.ranks.together(partial(self._own, list(own.values()), step))
        values: dict[str, Values] = {name: [None] * len(entries) for name in self.names}
        logged: dict[str, list[tuple[float, int]]] = {}
        for numbers, theirs in self.ranks.gather((list(own), scores)):
            for name, given in theirs.values.items():
                for number, value in zip(numbers, given, strict=True):
                    values[name][number] = value
            for name, mean in theirs.logged.items():
                logged.setdefault(name, []).append((mean, len(numbers)))
        for name, model in self.models.items():
            values[name] = [None if e.is_lost else value for e, value in zip(entries, model(entries), strict=True)]
        if self.environment:
            values[self.environment] = [e.transcript.outcome.reward if e.transcript else None for e in entries]
        return RewardScores(values, {name: _weighted_mean(means) for name, means in logged.items()})

    def _own(self, entries: list[RewardInput], step: int) -> RewardScores:
        scores = self.pool.score(entries, step)
        return scores._replace(values=scores.values | {name: one.rewards(entries) for name, one in self.judges.items()})


def _weighted_mean(means: list[tuple[float, int]]) -> float:
    total = sum(count for _, count in means)
    return sum(mean * (count / total) for mean, count in means)


def build_rewards(context: BuildContext) -> Rewards | None:
    """Returns the trainer's rewards, or None if it takes none.

    It loads the user's functions and asks each judge once, so that a fault in either shows before training.
    """
    options = context.recipe.trainer
    if options.task != Task.REWARDED:
        return None
    config, models = context.config, context.models
    pool = RewardPool(computed_rewards(options), config.steps, config.steps_per_epoch, models.merger.renderer.replies)
    context.closing.enter_context(pool).load()
    names = reward_names(options.reward_specs)
    judges = {}
    for name, spec in zip(names, options.reward_specs, strict=True):
        if isinstance(spec, Judged):
            judges[name] = JudgeClient(spec, context.observer.warn_from_rank)
            judges[name].check()
    keys = {f"trainer.rewards.{index}": name for index, name in enumerate(names)}
    reward_models = {keys[key]: _reward_model(info, context) for key, info in models.frozen.items() if key in keys}
    return Rewards(
        names, pool, judges, reward_models, models.tools.reward_name if models.tools else None, context.ranks
    )


def _reward_model(base: ModelInfo, context: BuildContext) -> Callable[[list[RewardInput]], Values]:
    merger = reward_merger(base)
    runner = build_frozen(base, context.recipe, merger.tokens, context.ranks, context.observer, like_policy=False)

    def rewards(entries: list[RewardInput]) -> Values:
        examples = [reward_example(merger, base, e.source, e.prompt_messages, e.reply.output or "") for e in entries]
        if over := [e.source for e in examples if merger.cap and len(e.sequences[0]) > merger.cap]:
            cause = f"{base.key}: a sample of {over[0]} is longer than the reward model's context of {merger.cap:,}."
            raise RunError(f"{cause}\n  Lower preprocessing.global_max_sequence_length.")
        if not np.isfinite(values := runner.totals(examples)).all():
            raise RunError(f"{base.key}: {base.spec.name} gave a reward that is not finite.\n  Use bf16 or fp32.")
        return list(values.tolist())

    return rewards
