"""The dry run's facts, as one JSON document."""

from typing import Any

from ftcli.build.data import Prepared
from ftcli.commands.preprocess.rows import shown
from ftcli.data.cache import findings
from ftcli.data.cache.counts import split_facts, splits_facts
from ftcli.data.packing import Packer
from ftcli.engines.devices import choose_device, idle_gpu_warning, process_count
from ftcli.memory.advice import memory_warnings
from ftcli.memory.device import devices
from ftcli.memory.plan import Plan, plan_memory
from ftcli.model.precision import choose_precision
from ftcli.recipe.data import Task
from ftcli.recipe.trainers import Precision
from ftcli.rewards.pool import RewardPool
from ftcli.rewards.trial import try_rewards


def report(prepared: Prepared, show: str) -> dict[str, Any]:
    """The counts, warnings, memory plan and shown rows of a dry run."""
    tokens = prepared.merger.tokens
    renderer = prepared.merger.renderer
    train = prepared.train
    plan = _plan(prepared)
    budget = int(plan.recipe.trainer.micro_batch_tokens)
    stored, computed, exact = findings.epoch_tokens(train, prepared.order, Packer("tree", budget))
    splits = splits_facts(train, prepared.eval, prepared.recipe.trainer.task)
    rewards, doubts = _rewards(prepared)
    idle_gpu = idle_gpu_warning(prepared.recipe.engine.device)
    return {
        "trainer": prepared.recipe.trainer.type,
        "train": splits["train"],
        "expert": None if prepared.expert is None else split_facts(prepared.expert, Task.ANSWERS),
        "eval": splits.get("eval"),
        "steps": prepared.rate.total,
        "steps_per_epoch": prepared.steps_per_epoch,
        "batch_size": prepared.order.batch_size,
        "epoch": {"stored_tokens": stored, "computed_tokens": computed, "exact": exact},
        "max_sequence_length": prepared.merger.cap,
        "chat_template": renderer.template is not None and prepared.has_chats,
        "stop_token": tokens.spelling(prepared.stop_ids[0]),
        "examples": shown(prepared, show),
        "rewards": rewards,
        "memory": plan.facts(),
        "warnings": [*prepared.warnings(), *doubts, *memory_warnings(plan), *filter(None, [idle_gpu])],
    }


def _plan(prepared: Prepared) -> Plan:
    """For the devices that `train` would use here."""
    recipe = prepared.recipe
    count = process_count(recipe)
    device = choose_device(recipe.engine.device, alone=count == 1 and recipe.engine.type == "ddp")
    if recipe.trainer.precision == Precision.AUTO:
        recipe = recipe.updated("trainer", precision=choose_precision(Precision.AUTO, device))
    return plan_memory(recipe, prepared, devices(recipe, device, count))


def _rewards(prepared: Prepared) -> tuple[dict[str, float | None], list[str]]:
    if not (options := prepared.recipe.trainer).reward_specs:
        return {}, []
    with RewardPool(options, prepared.rate.total, prepared.steps_per_epoch, prepared.merger.renderer.replies) as pool:
        return try_rewards(pool, prepared.train, prepared.merger.tokens)
