"""Whether two runs are the same run: everything that affects the result, and nothing else."""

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
from ftcli.recipe.sampling import SERVER_KEYS
from ftcli.recipe.schema import Recipe
from ftcli.runs.state import Digests, Identity

# Keys that may change in mid-run. Files count by their contents, and the run's length by its steps.
_FREE = (
    "output_dir",
    "engine",
    "trackers",
    "base_model.revision",
    "base_model.trust_remote_code",
    "adapter.path",
    "data.on_error",
    "trainer.chord.expert.path",
    "trainer.epochs",
    "trainer.max_steps",
    "trainer.micro_batch_tokens",
    "trainer.activation_checkpointing",
    "trainer.save_every",
    "trainer.keep_checkpoints",
    "trainer.tool_timeout",
    *(f"trainer.sampling.{name}" for name in SERVER_KEYS),
)
CODE = "the file of "  # a fingerprint that may change, so that a faulty reward or tool can be mended
_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".py")


def has_other_tokens(old: Identity, new: Identity) -> bool:
    return new.tokens != old.tokens and new.tokens.rpartition(":")[0] == old.tokens.rpartition(":")[0]


def has_other_code(old: Identity, new: Identity) -> bool:
    return any(
        key.startswith(CODE) and old.fingerprints.get(key, digest) != digest for key, digest in new.fingerprints.items()
    )


def changes_between(old: Identity, new: Identity, finished: bool) -> list[str]:
    before = dict(_settings(old.recipe))
    after = dict(_settings(new.recipe))
    sources = [key for recipe in (old.recipe, new.recipe) for key, _ in recipe.data.sources()]
    sources += [*old.recipe.frozen_models(), *new.recipe.frozen_models()]
    free = [*_FREE, *(f"{key}.{name}" for key in sources for name in ("path", "revision", "trust_remote_code"))]
    free += [key for key in after if key.endswith((".timeout", ".url", ".api_key_variable", ".data.path"))]
    free += [key for key in after if migrate.is_masked_copy(key, before.get(key), after[key])]
    if not new.recipe.trainer.keep_best:
        free.append("trainer.eval_every")
    if new.recipe.trainer.keep_best in (None, *new.recipe.trainer.own_metrics):
        free.append("evaluation")
    if not finished or new.steps > old.steps:
        free.append("trainer.save_dtype")
    if after["optimizer.warmup"] == old.warmup_steps:
        free.append("optimizer.warmup")
    changes = [
        f"{key} was {_shown(before.get(key))} and is {_shown(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key) and not any(f"{key}.".startswith(f"{name}.") for name in free)
    ]
    changes += [f"{key} was added or removed" for key in {"adapter.path"} & (before.keys() ^ after.keys())]
    shared = [key for key in old.fingerprints if key in new.fingerprints and not key.startswith(CODE)]
    for key in (key for key in shared if old.fingerprints[key] != new.fingerprints[key]):
        change = model_change(old, key, new.model_files[key]) if key in new.model_files else "has other contents"
        changes += [f"{key} {change}"] if change else []
    extended = new.steps > old.steps and new.recipe.optimizer.schedule == Schedule.CONSTANT
    if new.steps != old.steps and not extended and not changes:
        note = "trainer.epochs or trainer.max_steps; a run can only grow, and only on a constant schedule"
        changes.append(f"its length was {old.steps:,} steps and is {new.steps:,} ({note})")
    return changes


def _settings(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    """Without where local files are."""
    for key, value in flattened(recipe).items():
        name = key.rpartition(".")[2]
        if key == "trainer.tools":
            value = [tool.rpartition(":")[2] for tool in value]
        elif name in ("name", "chat_template", "function", "environment") and os.path.isabs(str(value)):
            value = "a local path" if name in ("name", "chat_template") else value.rpartition(":")[2]
        yield key, value


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)[:60]


def model_digests(folder: Path) -> Digests:
    """Of all that could be its weights, configuration, tokenizer or code."""
    paths = sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and path.is_file())
    return {path.name: file_digest(path) for path in paths}


def fingerprint(digests: Digests) -> str:
    """One digest for a model's files."""
    return hashlib.sha256("".join(name + digest for name, digest in digests.items()).encode()).hexdigest()


def model_change(old: Identity, key: str, now: Digests) -> str:
    """Returns how a local model with the files `now` differs from the model at `key` in the run `old`.

    The words follow the model's name in a message. They are empty if only notes and the like have come or gone.
    """
    runs_code = old.recipe.frozen_models().get(key, old.recipe.base_model).trust_remote_code
    stored = old.fingerprints[key]
    before = old.model_files.get(key)

    def matters(name: str) -> bool:
        return bool(MODEL_FILE.fullmatch(name)) or name.endswith((".safetensors", *[".py"] * runs_code))

    if before is None:
        guesses = migrate.possible_model_files(now, matters)
        return "" if stored in map(fingerprint, guesses) else "has other contents"
    for name in filter(matters, before | now):
        if before.get(name) != now.get(name):
            change = "is new" if name not in before else "differs" if name in now else "is gone"
            return f"has other contents: {name} {change}"
    return ""
