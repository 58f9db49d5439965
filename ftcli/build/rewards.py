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
        """Returns each reward's value for each entry, on every rank. `group` entries in a row share a prompt.

        A rollout whose environment was lost has no rewards.
        """
        groups = [entries[start : start + group] for start in range(0, len(entries), group)]
        assigned = share_of_rank(groups, self.ranks.rank, self.ranks.size)
        local = {index: entry for index, entry in assigned.items() if not entry.is_lost}
        local_scores = self.ranks.together(partial(self._score_locally, list(local.values()), step))

        values: dict[str, Values] = {name: [None] * len(entries) for name in self.names}
        logged: dict[str, list[tuple[float, int]]] = {}  # each rank's mean, and the entries that it is over
        for indices, scores in self.ranks.gather((list(local), local_scores)):
            for name, given in scores.values.items():
                for index, value in zip(indices, given, strict=True):
                    values[name][index] = value
            for name, mean in scores.logged.items():
                logged.setdefault(name, []).append((mean, len(indices)))
        for name, model in self.models.items():  # every rank calls it with all the entries, and its runner splits them
            pairs = zip(entries, model(entries), strict=True)
            values[name] = [None if entry.is_lost else value for entry, value in pairs]
        if self.environment:
            transcripts = (entry.transcript for entry in entries)
            values[self.environment] = [transcript.outcome.reward if transcript else None for transcript in transcripts]
        return RewardScores(values, {name: _weighted_mean(means) for name, means in logged.items()})

    def _score_locally(self, entries: list[RewardInput], step: int) -> RewardScores:
        scores = self.pool.score(entries, step)
        verdicts = {name: judge.rewards(entries) for name, judge in self.judges.items()}
        return scores._replace(values=scores.values | verdicts)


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
    """Loads a reward model, and returns a function that scores samples with it."""
    merger = reward_merger(base)
    runner = build_frozen(base, context.recipe, merger.tokens, context.ranks, context.observer, like_policy=False)

    def rewards(entries: list[RewardInput]) -> Values:
        examples = [
            reward_example(merger, base, entry.source, entry.prompt_messages, entry.reply.output or "")
            for entry in entries
        ]
        over = [example.source for example in examples if merger.cap and len(example.sequences[0]) > merger.cap]
        if over:
            cause = f"{base.key}: a sample of {over[0]} is longer than the reward model's context of {merger.cap:,}."
            raise RunError(f"{cause}\n  Lower preprocessing.global_max_sequence_length.")
        values = runner.totals(examples)
        if not np.isfinite(values).all():
            raise RunError(f"{base.key}: {base.spec.name} gave a reward that is not finite.\n  Use bf16 or fp32.")
        return list(values.tolist())

    return rewards
