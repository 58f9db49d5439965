"""All that ftcli knows of what its earlier releases stored. Readers pass what they have read through this module.

Nothing on the disk is rewritten. The functions take and return plain JSON, so that every layer can use them.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ftcli.disk.kinds import MANIFEST, MODEL_FILE, Kind
from ftcli.disk.staging import files_in, json_object
from ftcli.errors import InputError
from ftcli.masking import masked

# What earlier releases did for a recipe that leaves a key out, if that has changed. Keys are named by their last part.
VALUE_BEFORE_THE_KEY = {
    "draw_from": "kept",
    "on_overlap": "keep",
    "match": "exact",
    "parser": "datasets",
    "ignore_message_keys": "all",
    "unused_tensors": "carry",
    "quantize_experts": False,
    "beta": 0.5,  # of gkd
    "schedule": "cosine",  # of grpo
}


def default_rate(recipe: dict[str, Any]) -> float:
    """Returns the learning rate that a stored recipe had by default, in the releases that did not record that."""
    rates = dict.fromkeys(["dpo", "kto", "grpo"], (1e-5, 1e-6))
    rates |= {"classify": (5e-4, 2e-5), "rerank": (5e-4, 2e-5), "embed": (2e-4, 2e-5)}
    with_adapter, without_adapter = rates.get(recipe["trainer"]["type"], (2e-4, 1e-5))
    rate = with_adapter if recipe.get("adapter") else without_adapter
    optimizer = recipe["optimizer"]
    if optimizer["type"].startswith("muon") and optimizer["learning_rate"] != rate:  # the first release had AdamW's
        return round(3 * rate, 12)
    return rate


def require_readable(path: Path, version: int, newest: int, fix: str = "Upgrade ftcli.") -> None:
    """Raises if the format version of what is stored at `path` is above the newest that this release reads."""
    if version > newest:
        raise InputError(f"{path} was written by a newer ftcli.\n  {fix}")


def run_state(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a run.json with the fields that its release did not record, where they can be told."""
    recipe = stored["recipe"]
    return stored | {
        "has_chats": stored.get("has_chats", not recipe["data"].get("text")),
        "memory": {"micro_batch_tokens": 2048} | stored.get("memory", {}),
        # The releases before this key left FP8 weights to transformers.
        "may_have_misread_fp8": "unused_tensors" not in recipe["base_model"],
    }


def is_masked_copy(key: str, stored: Any, now: Any) -> bool:
    """Returns whether a recipe's stored value is `now` as earlier releases kept it: tools, with their URLs masked."""
    return key.endswith(".tools") and bool(stored == masked(str(now)))


def possible_model_files(now: dict[str, str], matters: Callable[[str], bool]) -> Iterator[dict[str, str]]:
    """Yields the files that an unchanged model's folder may have had in a run of the first release.

    That release kept one digest of all the files. Those that do not matter may have been added since: none of them,
    all of them, or any single file.
    """
    notes = [name for name in now if not matters(name)]
    for added in ([], notes, *([name] for name in notes)):
        yield {name: digest for name, digest in now.items() if name not in added}


def evaluation_flaw(made_from: dict[str, str]) -> str | None:
    """Returns why an evaluation cannot stand for its run, if its release did not record what it was made from."""
    if made_from:
        return None
    return "An earlier release made it, and did not record the weights or whether the rows were trained on."


def predictions(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the rows of a predictions.jsonl, each with `messages` and `references`.

    The first release kept only the rendered prompt. That becomes one message, without the lines that all rows share.
    """
    if not rows or "messages" in rows[0]:
        return rows
    start = 0
    if len(rows) > 1:
        start = os.path.commonprefix([row["prompt"].rstrip() for row in rows]).rfind("\n") + 1  # noqa: RUF071
    ellipsis = "… " if start else ""
    return [
        row
        | {
            "messages": [{"role": "user", "content": ellipsis + row["prompt"][start:]}],
            "references": [row["reference"]],
        }
        for row in rows
    ]


def is_unsealed_page(text: str) -> bool:
    """Returns whether this is a report of the first release, whose pages had no checksum."""
    return '<meta name="generator" content="ftcli">' in text[:500]


def unlisted_folder(folder: Path) -> tuple[Kind, list[str]] | None:
    """Returns the kind of a folder of the first release, and the names that ftcli's files in it can have.

    That release wrote no manifests, so its folders are known by their contents. Any other folder gives None.
    """
    state = _run_json(folder)
    if state:
        names = ["run.json", "recipe.yaml", "metrics.jsonl", "reference.safetensors"]
        if state["recipe"]["trainer"]["type"] in ("gkd", "grpo"):
            names.append("samples.jsonl")
        return Kind.RUN, names
    if folder.parent.name == "evaluations" and "generated_rows" in json_object(folder / "summary.json"):
        return Kind.EVALUATION, ["summary.json", "predictions.jsonl"]
    if folder.parent.name == "trackers" and _run_json(folder.parent.parent):
        return Kind.TRACKER, ["id", *(path.name for path in folder.glob("events.out.tfevents.*"))]
    if not (folder / "README.md").is_file():
        return None
    card = (folder / "README.md").read_bytes()
    if b"trained with ftcli" not in card or MANIFEST.encode() in card:  # later cards name the manifest
        return None
    names = ["README.md", *filter(MODEL_FILE.fullmatch, files_in(folder))]
    if b"A merged LoRA" in card or (folder.name == "export" and _run_json(folder.parent)):
        return Kind.EXPORT, names
    return Kind.MODEL, names


def _run_json(folder: Path) -> dict[str, Any]:
    state = json_object(folder / "run.json")
    return state if {"format_version", "fingerprints", "recipe"} <= state.keys() else {}
