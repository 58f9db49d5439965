"""Builds the trainer that the recipe names. A new trainer is registered here."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, assert_never

from ftcli.build.agent import build_agent
from ftcli.build.config import BuildContext
from ftcli.build.dataset import Datasets
from ftcli.build.frozen import FrozenModels
from ftcli.build.heads import build_head_trainer
from ftcli.build.rewards import Rewards
from ftcli.data.dataset import WithSpares
from ftcli.data.streaming import StreamingDataset
from ftcli.forward.head.readouts import AsSampled
from ftcli.generation.rollout import Rollouts
from ftcli.generation.turns import TurnReader
from ftcli.generation.types import SamplingParams, TextGenerator
from ftcli.model.base import ModelInfo
from ftcli.recipe.trainers import (
    Classify,
    Correction,
    Dpo,
    Embed,
    Gkd,
    Grpo,
    GrpoLoss,
    Kto,
    Rerank,
    Reward,
    Samples,
    Sft,
)
from ftcli.rewards.tool_health import ToolHealth
from ftcli.trainers.chord import Expert
from ftcli.trainers.dpo import DpoObjective
from ftcli.trainers.gkd import GkdTrainer
from ftcli.trainers.grpo import GrpoTrainer
from ftcli.trainers.kto import KtoTrainer
from ftcli.trainers.pairs import PairTrainer
from ftcli.trainers.reward import BradleyTerry
from ftcli.trainers.score_centering import CENTERED_TOKENS
from ftcli.trainers.sft import SftTrainer
from ftcli.training.reference import (
    ReferenceLogProbs,
    WithReference,
    summed_log_probs,
)
from ftcli.training.runner import ModelRunner
from ftcli.training.trainer import Trainer


class SamplingParts(NamedTuple):
    """What a trainer that draws samples needs besides its models."""

    generator: TextGenerator
    tool_health: ToolHealth
    record: Callable[[list[dict[str, Any]]], None]  # keeps samples for the run folder
    rewards: Rewards | None


def build_trainer(
    context: BuildContext, datasets: Datasets, policy: ModelRunner, frozen: FrozenModels, sampling: SamplingParts
) -> Trainer:
    """Returns the recipe's trainer. It loads any frozen model that the trainer keeps using."""
    options = context.recipe.trainer
    train, held_out = datasets.train, datasets.held_out
    match options:
        case Sft():
            return SftTrainer(train, held_out)
        case Dpo():
            if options.needs_reference and isinstance(train, StreamingDataset):
                train = WithReference(train, frozen.live_reference(policy, summed_log_probs))
            return PairTrainer(train, held_out, policy, partial(DpoObjective, options))
        case Kto():
            return KtoTrainer(train, held_out, datasets.mismatched_train, datasets.mismatched_held_out, policy, options)
        case Reward():
            return PairTrainer(train, held_out, policy, lambda _: BradleyTerry(options.centring))
        case Classify() | Rerank() | Embed():
            return build_head_trainer(context, options, datasets, policy)
        case Gkd():
            builder = frozen.teacher_builder
            assert builder is not None
            rollouts = _build_rollouts(context, options, sampling, *builder.readers)
            teacher = builder.teacher(policy)
            return GkdTrainer(
                train, held_out, options, rollouts, sampling.generator, teacher, builder.generator(policy)
            )
        case Grpo():
            assert isinstance(train, WithSpares) and sampling.rewards is not None
            per_token = _per_token_columns(options, policy, frozen)
            expert = Expert(options.chord, datasets.expert) if options.chord else None
            rollouts = _build_rollouts(context, options, sampling)
            return GrpoTrainer(
                train,
                held_out,
                options,
                rollouts,
                sampling.generator,
                sampling.rewards,
                per_token,
                expert,
                context.observer.warn,
                policy.scorer.device,
            )
        case _:
            assert_never(options)


def _build_rollouts(context: BuildContext, options: Samples, sampling: SamplingParts, *others: ModelInfo) -> Rollouts:
    """Returns Rollouts that stop where the base or any of `others` would, and hold only ids that all of them know."""
    models = context.models
    merger = models.merger
    readers = [models.base, *others]
    stop_ids = {*models.stop_ids, *(stop_id for model in readers for stop_id in model.stop_ids)}
    params = SamplingParams(options.sampling, stop_ids, min(model.text_config.vocab_size for model in readers))
    is_centered = isinstance(options, Grpo) and options.loss == GrpoLoss.SCORE_CENTERING
    params = params._replace(likeliest=CENTERED_TOKENS if is_centered else 0, needs_routes=options.replays_routing)
    agent = build_agent(context.recipe, merger, models.tools, context.closing, sampling.tool_health)
    reader = TurnReader.of(merger)
    steps = context.config.steps
    return Rollouts(params, merger.cap, options.seed, reader, agent, sampling.record, options.steps_ahead, steps)


def _per_token_columns(options: Grpo, policy: ModelRunner, frozen: FrozenModels) -> dict[str, ReferenceLogProbs]:
    """Returns what computes each column of log-probabilities that grpo's loss needs before its updates."""
    log_probs = partial(ModelRunner.log_probs, readout=AsSampled(options.sampling))
    columns = {}
    if options.beta:
        columns["reference"] = frozen.live_reference(policy, log_probs)
    # Where the sampler's probabilities differ, the ratios are to the policy's own from before the updates.
    if options.updates > 1 and (options.server_options or options.chosen_correction != Correction.NONE):
        columns["before"] = partial(log_probs, policy)
    return columns
