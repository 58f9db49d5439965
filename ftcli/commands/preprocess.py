"""Runs `ftcli preprocess`, the dry run, which gives its facts as one JSON document and can dump the rows' tokens."""

import json
import re
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ftcli.build.agent import build_agent
from ftcli.build.data import DataSummary, prepare
from ftcli.build.data_checks import data_warnings, require_keys_in_effect
from ftcli.build.run_models import RunModels
from ftcli.commands.agent_trial import AgentTrial, transcript_without_agent
from ftcli.data.cache.findings import notes, split_facts, splits_facts
from ftcli.data.cache.splits import Split
from ftcli.data.encode.tokens import Tokens
from ftcli.data.example import Example, TokenSequence
from ftcli.data.images.ids import image_ids, image_with
from ftcli.disk.staging import replacing
from ftcli.engines.devices import choose_device, idle_gpu_warning, process_count
from ftcli.errors import InputError, listing
from ftcli.generation.agent import ToolAgent
from ftcli.memory.advice import memory_warnings
from ftcli.memory.device import devices
from ftcli.memory.plan import Plan, plan_memory
from ftcli.model.precision import choose_precision
from ftcli.observer import Observer
from ftcli.recipe.data import PASSAGE_TASKS, Format, Task
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Precision
from ftcli.rewards.pool import RewardPool, computed_rewards
from ftcli.rewards.tool_health import ToolHealth
from ftcli.rewards.trial import Tried, no_transcript, try_rewards

_DUMPED = re.compile(
    rb'\{"source": ".*", "sequences": \[\{"input_ids": .*\]\}\](, "(labels?|margin|relevance)": .*)?\}\n'
)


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
    """Returns the counts, notes, warnings, memory plan and shown rows of a dry run."""
    require_keys_in_effect(recipe, models, data)
    tokens = models.merger.tokens
    renderer = models.merger.renderer
    train = data.preview
    plan = _plan(recipe, models, data)
    epoch = plan.epoch(data)
    splits = splits_facts(train, data.eval, recipe.trainer.task)
    with ExitStack() as closing:
        agent = build_agent(recipe, models.merger, models.tools, closing, ToolHealth(Observer().warn))
        environment = None
        transcript: Tried = no_transcript
        if isinstance(agent, ToolAgent):
            trial = AgentTrial(agent, train)
            environment, transcript = trial.environment(), trial.transcript
        elif agent:
            transcript = partial(transcript_without_agent, train)
        rewards, reward_warnings = _rewards(recipe, models, data, transcript)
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
        "stop_token": tokens.spelling(models.stop_ids[0]) if models.stop_ids else None,
        "classes": models.classes and models.classes.model_dump(mode="json", include={"problem", "labels"}),
        "examples": [_example(split, row, tokens, recipe.trainer.task) for split, row in _chosen(data, show)],
        "rewards": rewards,
        "tools": models.tools.schemas if models.tools else [],
        "environment": environment,
        "memory": plan.facts(),
        "notes": list(notes(train, data.eval, recipe.trainer.task)),
        "warnings": [
            *data_warnings(recipe, models, data),
            *reward_warnings,
            *memory_warnings(plan),
            *filter(None, [idle_gpu]),
        ],
    }


def _plan(recipe: Recipe, models: RunModels, data: DataSummary) -> Plan:
    """Plans the memory for the devices that `train` would use on this machine."""
    count = process_count(recipe)
    device = choose_device(recipe.engine.device, alone=count == 1 and recipe.engine.type == "ddp")
    if recipe.trainer.precision == Precision.AUTO:
        recipe = recipe.updated("trainer", precision=choose_precision(Precision.AUTO, device))
    plan = plan_memory(recipe, models, data, devices(recipe, device, count))
    plan.require_possible(recipe)
    return plan


def _rewards(
    recipe: Recipe, models: RunModels, data: DataSummary, transcript: Tried
) -> tuple[dict[str, float | None], list[str]]:
    """Tries the rewards on the rows' answers, and returns each reward's mean and any warnings."""
    if not recipe.trainer.reward_specs:
        return {}, []
    rewards = computed_rewards(recipe.trainer)
    with RewardPool(rewards, data.steps, data.steps_per_epoch, models.merger.renderer.replies) as pool:
        return try_rewards(pool, data.preview, models.merger.tokens, transcript)


def _chosen(data: DataSummary, show: str) -> list[tuple[Split, int]]:
    """Returns the rows that --show asks for: so many, spread over the data, or those of the record at `file:line`."""
    if show.isdecimal():  # spread, since data is often sorted by label
        used = np.flatnonzero(data.preview.used)
        return [(data.preview, used[int(i)]) for i in np.linspace(0, len(used) - 1, min(int(show), len(used)))]
    written, _, line = show.replace("\\", "/").rpartition(":")
    name = _file_meant(written, {name for origin in data.origins.values() for name in origin.store.names})
    sources = [source for split in data.splits for source in split.by_source()]
    found = [(source, row) for source in sources for row in _rows_at(source, name, int(line))]
    if not found:
        among = " in the stream's sample" if data.preview.is_sample else ""
        raise InputError(f"--show: {name} has no row at line {line}{among}.\n  Give a line that a row starts on.")
    return found


def _file_meant(written: str, names: set[str]) -> str:
    """Returns the one name among `names` that is `written`, or the same path with more or fewer leading folders."""
    if written in names:
        return written
    matches = [name for name in names if f"/{name}".endswith(f"/{written}") or written.endswith(f"/{name}")]
    if len(matches) != 1:
        raise InputError(f"--show: {written} is not one of the data's files.\n  They are {listing(sorted(names))}.")
    return matches[0]


def _rows_at(source: Split, name: str, line: int) -> list[int]:
    """Returns the rows of the record that covers this line of a file, if they are among one source's rows."""
    (origin,) = source.origins
    store = origin.store
    if name not in store.names:
        return []
    file = store.names.index(name)
    starts = store.rows["line"][store.rows["file"] == file]
    has_long_records = origin.found.files[file].format in (Format.TEXT, Format.JSON)  # which span several lines
    start = 0
    if has_long_records or line <= starts.max(initial=0):
        start = starts[starts <= line].max(initial=0)
    return list(np.flatnonzero((source.column("file") == file) & (source.column("line") == start)).tolist())


def _rating(example: Example, task: Task) -> dict[str, Any]:
    """Returns a row's labels, its passages' relevance or a pair's margin, as the field that shows it, if any."""
    if not example.sequences:
        return {}
    columns = example.sequences[0].columns
    if task == Task.CLASSES:
        return {"labels": columns["labels"]}
    if task in PASSAGE_TASKS:  # embed's first sequence is the query, and has none
        return {"relevance": [sequence.columns.get("relevance") for sequence in example.sequences]}
    rating = columns["rating"]
    if task == Task.LABELLED:
        return {"label": bool(rating)}
    if rating:
        return {"margin": rating}
    return {}


def _example(split: Split, row: int, tokens: Tokens, task: Task) -> dict[str, Any]:
    """Returns a row as --show gives it, with the reason if it was dropped."""
    example = split.example(row)
    return _rating(example, task) | {
        "source": split.place(row),
        "split": split.name,
        "dropped": next((reason for reason, rows in split.phrases("dropped").items() if rows[row]), None),
        "sequences": [_spans(sequence, tokens) for sequence in example.sequences],
    }


def _spans(sequence: TokenSequence, tokens: Tokens) -> list[dict[str, Any]]:
    """Splits a sequence's text wherever the weight changes.

    It decodes whole prefixes, since a token's text can depend on what precedes it.
    """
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
    fields = {"input_ids": ids.tolist(), "weights": sequence.weights.tolist()}
    if images:
        fields["images"] = images
    return fields


def _write_dump(train: Split, task: Task, models: RunModels, path: Path) -> None:
    """Writes the tokens of the training rows as JSON lines. Each record has one, which a document's windows share."""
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
                fields = {"source": examples[0].source, "sequences": listed} | _rating(examples[0], task)
                file.write(json.dumps(fields) + "\n")
    except OSError as error:
        raise InputError(f"--dump: cannot write {path}: {error.strerror}.\n  Choose another file.") from error
