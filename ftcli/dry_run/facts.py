"""The dry run's facts, as one JSON document."""

from typing import Any

import numpy as np
import torch

from ftcli.cli.rows import shown
from ftcli.data import findings
from ftcli.data.order import visits
from ftcli.data.packing import Packer
from ftcli.data.splits import Split
from ftcli.engines.ranks import choose_device
from ftcli.memory.advice import memory_warnings
from ftcli.memory.device import devices
from ftcli.memory.plan import Plan, plan_memory
from ftcli.model.precision import choose_precision
from ftcli.prepare import Prepared
from ftcli.recipe.data import Task
from ftcli.recipe.sampling import Grpo
from ftcli.recipe.trainers import Precision
from ftcli.rewards.judge import Judge
from ftcli.rewards.trial import try_rewards

_BINS = 8


def report(prepared: Prepared, show: str) -> dict[str, Any]:
    tokens, renderer, train = prepared.merger.tokens, prepared.merger.renderer, prepared.train
    plan = _plan(prepared)
    budget = int(plan.recipe.trainer.micro_batch_tokens)
    stored, computed, exact = findings.epoch_tokens(train, prepared.order, Packer("tree", budget))
    held_out, task = prepared.eval, prepared.recipe.trainer.task
    rewards, doubts = _rewards(prepared)
    leaks = {} if held_out is None else {"also_trained": len(findings.shared(held_out, train))}
    return {
        "trainer": prepared.recipe.trainer.type,
        "train": _split(train, task),
        "expert": None if prepared.expert is None else _split(prepared.expert, Task.ANSWERS),
        "eval": None if held_out is None else _split(held_out, task) | leaks,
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
        "warnings": [*prepared.warnings(), *doubts, *memory_warnings(plan)],
    }


def _plan(prepared: Prepared) -> Plan:
    """For the devices that `train` would use here."""
    recipe, asked = prepared.recipe, prepared.recipe.engine.processes
    count = max(1, torch.cuda.device_count()) if asked == "auto" else asked
    device = choose_device(0, alone=count == 1 and recipe.engine.type == "ddp")
    if recipe.trainer.precision == Precision.AUTO:
        recipe = recipe.updated("trainer", precision=choose_precision(Precision.AUTO, device))
    return plan_memory(recipe, prepared, devices(recipe, device, count))


def _rewards(prepared: Prepared) -> tuple[dict[str, float | None], list[str]]:
    if not isinstance(options := prepared.recipe.trainer, Grpo):
        return {}, []
    with Judge(options, prepared.rate.total, prepared.steps_per_epoch) as judge:
        return try_rewards(judge, prepared.train, prepared.merger.tokens)


def _counts(split: Split) -> dict[str, Any]:
    return {
        "read": split.read,
        "used": split.records(split.used),
        "truncated": split.records(split.column("truncated")),
        "dropped": {reason: split.records(rows) for reason, rows in split.phrases("dropped").items()},
        "examples": len(split),
        "tokens": int(split.column("tokens").sum()),
        "trained_tokens": int(split.column("trained").sum()),
    }


def _split(split: Split, task: Task) -> dict[str, Any]:
    lengths = split.column("longest")[split.used]
    marks = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    facts = _counts(split)
    if task == Task.LABELLED:
        facts |= {"good": findings.good_rows(split), "bad": len(split) - findings.good_rows(split)}
    elif task in (Task.PAIRS, Task.SCORED_PAIRS):
        facts["chosen_longer"] = findings.chosen_longer(split)
    return facts | {
        "lengths": dict(zip(("min", "median", "p95", "max"), marks, strict=True)),
        "histogram": _histogram(lengths),
        "lost_tokens": int(split.column("lost").sum()),
        "length_for_99_percent": findings.length_to_keep(split, 0.99),
        "duplicates": len(findings.duplicates(split)),
        "conflicting": len(findings.conflicts(split)),
        "sources": [_source(part) for part in split.by_source()],
    }


def _source(part: Split) -> dict[str, Any]:
    origin = part.shares[0].origin
    weight = origin.source.weight if part.name == "train" else 1
    return {
        "key": origin.key,
        "name": origin.name,
        "files": len(origin.found.files),
        "split": origin.found.split,
        "shapes": origin.store.summary.shapes,
        "weight": weight,
        "per_epoch": visits(len(part), weight),
        "cached": origin.cached,
    } | _counts(part)


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Lengths have a long tail, so each bin is a constant factor wider than the last."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _BINS + 1).round().astype(int)).tolist()
    counts = np.histogram(lengths, edges)[0].tolist()
    return [{"from": a, "to": b - 1, "rows": n} for a, b, n in zip(edges, edges[1:], counts, strict=False)]
