"""`ftcli preprocess`, the dry run: its facts as one JSON document, and the rows that --show and --dump give."""

import json
import re
from contextlib import ExitStack, nullcontext
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ftcli.build.agent import build_agent
from ftcli.build.data import DataSummary, prepare
from ftcli.build.data_checks import data_warnings, require_keys_in_effect
from ftcli.build.run_models import RunModels
from ftcli.commands.agent_trial import AgentTrial
from ftcli.data.cache.findings import split_facts, splits_facts
from ftcli.data.cache.splits import Split
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example, TokenSequence
from ftcli.data.images.ids import image_ids, image_with
from ftcli.disk.staging import replacing
from ftcli.engines.devices import choose_device, idle_gpu_warning, process_count
from ftcli.errors import InputError, listing
from ftcli.memory.advice import memory_warnings
from ftcli.memory.device import devices
from ftcli.memory.plan import Plan, plan_memory
from ftcli.model.precision import choose_precision
from ftcli.observer import Observer
from ftcli.recipe.data import Format, Task
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Precision
from ftcli.rewards.pool import RewardPool, computed_rewards
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.trial import no_transcript, try_rewards

_DUMPED = re.compile(rb'\{"source": ".*", "sequences": \[\{"input_ids": .*\]\}\](, "(label|margin)": [^,]*)?\}\n')


def dry_run(recipe: Recipe, show: str, dump: Path | None, observer: Observer) -> dict[str, Any]:
    """Tokenises a recipe's data and returns the facts of it. With `dump`, it also writes the rows' tokens there."""
    if not re.fullmatch(r"(.+:)?[0-9]{1,18}", show):
        raise InputError(f"--show: {show} is neither a count nor a place.\n  Write 5, or tickets.csv:37.")
    models, data = prepare(recipe, observer)
    facts = _report(recipe, models, data, show)
    if dump:
        _write_dump(data.preview, recipe.trainer.task, models, dump)
    return facts


def _report(recipe: Recipe, models: RunModels, data: DataSummary, show: str) -> dict[str, Any]:
    """The counts, warnings, memory plan and shown rows of a dry run."""
    require_keys_in_effect(recipe, models, data)
    tokens = models.merger.tokens
    renderer = models.merger.renderer
    train = data.preview
    plan = _plan(recipe, models, data)
    epoch = plan.epoch(data)
    splits = splits_facts(train, data.eval, recipe.trainer.task)
    with ExitStack() as closing:
        agent = build_agent(recipe, models.merger, models.tools, closing, ToolHealth(Observer().warn))
        trial = AgentTrial(agent, train) if agent else None
        environment = trial.environment() if trial else None
        rewards, doubts = _rewards(recipe, models, data, trial)
    idle_gpu = idle_gpu_warning(recipe.engine.device)
    return {
        "trainer": recipe.trainer.type,
        "train": splits["train"],
        "expert": None if data.expert is None else split_facts(data.expert, Task.ANSWERS),
        "eval": splits.get("eval"),
        "steps": data.steps,
        "steps_per_epoch": data.steps_per_epoch,
        "batch_size": data.order.batch_size,
        "epoch": {
            "stored_tokens": epoch.stored_tokens,
            "computed_tokens": epoch.computed_tokens,
            "exact": epoch.is_exact,
        },
        "max_sequence_length": models.merger.cap,
        "chat_template": renderer.template is not None and models.has_chats,
        "stop_token": tokens.spelling(models.stop_ids[0]),
        "examples": [_example(split, row, tokens, recipe.trainer.task) for split, row in _chosen(data, show)],
        "rewards": rewards,
        "tools": models.tools.schemas if models.tools else [],
        "environment": environment,
        "memory": plan.facts(),
        "warnings": [*data_warnings(recipe, models, data), *doubts, *memory_warnings(plan), *filter(None, [idle_gpu])],
    }


def _plan(recipe: Recipe, models: RunModels, data: DataSummary) -> Plan:
    """For the devices that `train` would use here."""
    count = process_count(recipe)
    device = choose_device(recipe.engine.device, alone=count == 1 and recipe.engine.type == "ddp")
    if recipe.trainer.precision == Precision.AUTO:
        recipe = recipe.updated("trainer", precision=choose_precision(Precision.AUTO, device))
    return plan_memory(recipe, models, data, devices(recipe, device, count))


def _rewards(
    recipe: Recipe, models: RunModels, data: DataSummary, trial: AgentTrial | None
) -> tuple[dict[str, float | None], list[str]]:
    if not (options := recipe.trainer).reward_specs:
        return {}, []
    rewards = computed_rewards(options)
    with RewardPool(rewards, data.steps, data.steps_per_epoch, models.merger.renderer.replies) as pool:
        return try_rewards(pool, data.preview, models.merger.tokens, trial.transcript if trial else no_transcript)


def _chosen(data: DataSummary, show: str) -> list[tuple[Split, int]]:
    """A count is spread over the data, which is often sorted by label. `file:line` is the record that has the line."""
    if show.isdecimal():
        used = np.flatnonzero(data.preview.used)
        return [(data.preview, used[int(i)]) for i in np.linspace(0, len(used) - 1, min(int(show), len(used)))]
    name, _, line = show.replace("\\", "/").rpartition(":")
    names = {known for origin in data.origins.values() for known in origin.store.names}
    meant = [n for n in names if n == name] or [
        n for n in names if f"/{n}".endswith(f"/{name}") or name.endswith(f"/{n}")
    ]
    if len(meant) != 1:
        raise InputError(f"--show: {name} is not one of the data's files.\n  They are {listing(sorted(names))}.")
    found = []
    for part in (part for split in data.splits for part in split.by_source()):
        store = part.origins[0].store
        if meant[0] in store.names:
            file = store.names.index(meant[0])
            lines = store.rows["line"][store.rows["file"] == file]
            one_line_each = part.origins[0].found.files[file].format not in (Format.TEXT, Format.JSON)
            beyond = one_line_each and int(line) > lines.max(initial=0)
            start = 0 if beyond else lines[lines <= int(line)].max(initial=0)
            rows = np.flatnonzero((part.column("file") == file) & (part.column("line") == start))
            found += [(part, int(row)) for row in rows]
    if not found:
        among = " in the stream's sample" * data.preview.is_sample
        raise InputError(f"--show: {meant[0]} has no row at line {line}{among}.\n  Give a line that a row starts on.")
    return found


def _rating(example: Example, task: Task) -> dict[str, Any]:
    rating = example.sequences[0].columns["rating"] if example.sequences else None
    if task == Task.LABELLED and rating is not None:
        return {"label": bool(rating)}
    return {"margin": rating} if rating else {}


def _example(split: Split, row: int, tokens: Tokens, task: Task) -> dict[str, Any]:
    reasons = () if split.used[row] else (why for why, rows in split.phrases("dropped").items() if rows[row])
    return _rating(split.example(row), task) | {
        "source": split.place(row),
        "split": split.name,
        "dropped": next(iter(reasons), None),
        "sequences": [_spans(sequence, tokens) for sequence in split.example(row).sequences],
    }


def _spans(sequence: TokenSequence, tokens: Tokens) -> list[dict[str, Any]]:
    """Runs of text with one weight. Prefixes are decoded, since a token's text can depend on what precedes it."""
    spans = []
    end = 0
    before = ""
    for weight, run in groupby(sequence.weights.tolist()):
        end += len(list(run))
        text = tokens.decode(sequence.ids[:end].tolist())
        spans.append({"text": text[len(before) :], "trained": weight > 0, "weight": round(weight, 6)})
        before = text
    return spans


def _dumped(sequence: TokenSequence, placeholder_id: int) -> dict[str, Any]:
    ids = np.where(sequence.ids < 0, placeholder_id, sequence.ids)
    images = [str(image_with(image).path) for image in image_ids(sequence.ids)]
    return {"input_ids": ids.tolist(), "weights": sequence.weights.tolist()} | ({"images": images} if images else {})


def _write_dump(train: Split, task: Task, models: RunModels, path: Path) -> None:
    """A line per record, so a document's windows share one."""
    placeholder_id = models.merger.images.placeholder_id if models.merger.images else 0
    if train.is_sample:
        raise InputError("--dump: only a sample of a stream is tokenised.\n  Remove streaming, and set limit.")
    try:
        if path.is_file():
            with path.open("rb") as old:
                if not all(_DUMPED.fullmatch(line) for line in old):
                    raise InputError(f"--dump: {path} exists and is not an earlier dump.\n  Choose another file.")
        record_of = np.cumsum(train.begins)
        is_special = path.exists() and not path.is_file()  # such as a pipe
        with (
            nullcontext(path) if is_special else replacing(path.resolve()) as target,
            target.open("w", encoding="utf-8") as file,
        ):
            for _, rows in groupby(np.flatnonzero(train.used), record_of.__getitem__):
                examples = [train.example(int(row)) for row in rows]
                sequences = [sequence for example in examples for sequence in example.sequences]
                listed = [_dumped(sequence, placeholder_id) for sequence in sequences]
                file.write(
                    json.dumps({"source": examples[0].source, "sequences": listed} | _rating(examples[0], task)) + "\n"
                )
    except OSError as error:
        raise InputError(f"--dump: cannot write {path}: {error.strerror}.\n  Choose another file.") from error
