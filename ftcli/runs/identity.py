"""Decides whether two runs are the same run, by comparing all that affects the result and nothing else."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ftcli.disk import migrate
from ftcli.disk.fingerprint import file_digest
from ftcli.disk.kinds import MODEL_FILE
from ftcli.recipe.load import flattened
from ftcli.recipe.optimizers import Schedule
from ftcli.recipe.sampling import SAMPLER_KEYS
from ftcli.recipe.schema import Recipe
from ftcli.runs.state import Digests, Identity

# Keys that may change in mid-run. Files count by their contents, and the run's length by its steps.
_FREE_KEYS = (
    "output_dir",
    "engine",
    "trackers",
    "base_model.revision",
    "base_model.trust_remote_code",
    "base_model.unpack",
    "adapter.path",
    "data.on_error",
    "trainer.chord.expert.path",
    "trainer.drift_prompts.path",
    "trainer.measure_drift",
    "trainer.epochs",
    "trainer.max_steps",
    "trainer.micro_batch_tokens",
    "trainer.activation_checkpointing",
    "trainer.save_every",
    "trainer.keep_checkpoints",
    "trainer.tool_timeout",
    "trainer.agent.at_once",
    "trainer.teacher_context_file",
    *(f"trainer.sampling.{name}" for name in SAMPLER_KEYS),
)
CODE = "the file of "  # a fingerprint that may change, so that a faulty reward or tool can be mended
_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def has_other_tokens(old: Identity, new: Identity) -> bool:
    """Returns whether the data's tokens differ. Digests that were made by different methods are not compared."""
    return new.tokens != old.tokens and new.tokens.rpartition(":")[0] == old.tokens.rpartition(":")[0]


def has_other_code(old: Identity, new: Identity) -> bool:
    """Returns whether the file of a reward, a tool or the environment differs."""
    return any(
        key.startswith(CODE) and old.fingerprints.get(key, digest) != digest for key, digest in new.fingerprints.items()
    )


def changes_between(old: Identity, new: Identity, finished: bool) -> list[str]:
    """Returns a phrase for each difference that keeps `new` from resuming `old`. `finished` says whether `old` has."""
    before = dict(_settings(old.recipe))
    after = dict(_settings(new.recipe))
    free = _free_keys(old, new, finished, after)
    changes = []
    for key in before | after:
        if before.get(key) == after.get(key) or migrate.is_masked_copy(key, before.get(key), after.get(key)):
            continue
        if not any(f"{key}.".startswith(f"{name}.") for name in free):
            changes.append(f"{key} was {_shown(before.get(key))} and is {_shown(after.get(key))}")
    if ("adapter.path" in before) != ("adapter.path" in after):
        changes.append("adapter.path was added or removed")
    changes += _content_changes(old, new)
    extended = new.steps > old.steps and new.recipe.optimizer.schedule == Schedule.CONSTANT
    if new.steps != old.steps and not extended and not changes:
        note = (
            "set by trainer.epochs or trainer.max_steps; a run can only be made longer, and only on a constant schedule"
        )
        changes.append(f"its length was {old.steps:,} steps and is {new.steps:,} ({note})")
    return changes


def _free_keys(old: Identity, new: Identity, finished: bool, after: dict[str, Any]) -> list[str]:
    """Returns the keys, and whole sections, that may differ between these runs. `after` has the settings of `new`."""
    sources = [key for recipe in (old.recipe, new.recipe) for key, _ in recipe.data.sources()]
    sources += [*old.recipe.frozen_models(), *new.recipe.frozen_models()]
    free = [*_FREE_KEYS, *(f"{key}.{name}" for key in sources for name in ("path", "revision", "trust_remote_code"))]
    free += [key for key in after if key.endswith((".timeout", ".folder", ".url", ".api_key_variable", ".data.path"))]
    if not new.recipe.trainer.keep_best:
        free.append("trainer.eval_every")
    if new.recipe.trainer.keep_best in (None, *new.recipe.trainer.own_metrics):
        free.append("evaluation")
    if not new.recipe.trainer.max_drift:
        free.append("trainer.drift_prompts")
    if not finished or new.steps > old.steps:
        free.append("trainer.save_dtype")
    if after["optimizer.warmup"] == old.warmup_steps:
        free.append("optimizer.warmup")
    return free


def _content_changes(old: Identity, new: Identity) -> Iterator[str]:
    """Yields a phrase for each data file, template or model that both runs use and whose contents differ."""
    for key, digest in old.fingerprints.items():
        if key.startswith(CODE) or new.fingerprints.get(key, digest) == digest:
            continue
        change = model_change(old, key, new.model_files[key]) if key in new.model_files else "has other contents"
        if change:
            yield f"{key} {change}"


def _settings(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its value, from which the places of local files are left out."""
    for key, value in flattened(recipe).items():
        name = key.rpartition(".")[2]
        if key == "trainer.tools":
            value = [tool.rpartition(":")[2] for tool in value]
        elif name in ("name", "chat_template") and os.path.isabs(str(value)):
            value = "a local path"
        elif (name in ("function", "environment") or key == f"trainer.tools.{name}") and os.path.isabs(str(value)):
            value = value.rpartition(":")[2]  # the name in file.py:name
        yield key, value


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)[:60]


def model_digests(folder: Path) -> Digests:
    """Returns the digest of each file in a model's folder that could be weights, configuration, tokenizer or code."""
    paths = sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and path.is_file())
    return {path.name: file_digest(path) for path in paths}


def fingerprint(digests: Digests) -> str:
    """Returns a single digest of the names and the digests of a model's files."""
    return hashlib.sha256("".join(name + digest for name, digest in digests.items()).encode()).hexdigest()


def model_change(old: Identity, key: str, now: Digests) -> str:
    """Returns how a local model with the files `now` differs from the model at `key` in the run `old`.

    The words follow the model's name in a message. They are empty if only notes and the like have come or gone.
    """
    runs_code = old.recipe.frozen_models().get(key, old.recipe.base_model).trust_remote_code
    stored = old.fingerprints[key]
    before = old.model_files.get(key)

    def matters(name: str) -> bool:
        if name.endswith(".py") and runs_code:
            return True
        return bool(MODEL_FILE.fullmatch(name)) or name.endswith(".safetensors")

    if before is None:  # the run has only the digest of all the files together
        guesses = migrate.possible_model_files(now, matters)
        return "" if stored in map(fingerprint, guesses) else "has other contents"
    for name in filter(matters, before | now):
        if name not in before:
            return f"has other contents: {name} is new"
        if name not in now:
            return f"has other contents: {name} is gone"
        if before[name] != now[name]:
            return f"has other contents: {name} differs"
    return ""
