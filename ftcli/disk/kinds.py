"""Telling ftcli's files from the user's in a folder that has no manifest.

A checkpoint lists its own files. The first release wrote no manifests, so its folders are known by their contents.
"""

import json
import re
import zlib
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

from ftcli.disk.staging import files_in

MANIFEST = ".ftcli-manifest"
Checksums = dict[str, int | None]  # by relative path; None if it is not known
Fingerprint = dict[str, str]  # the digest of each source of a result, by its name; see fingerprint.py
# What transformers and peft read of a model's folder.
MODEL_FILE = re.compile(
    r"(|adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)config\.json"
    r"|(|adapter_|pytorch_)model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|merges|spiece|tekken)\.(json|txt|model)"
    r"|chat_template\.(jinja|json)|additional_chat_templates/.*|(modeling|configuration|tokenization)_\w+\.py"
)


class Kind(StrEnum):
    """What a folder of ftcli's is."""

    RUN = "run"
    MODEL = "model"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    EXPORT = "export"
    TRACKER = "tracker"
    TOKENS = "tokens"
    SWEEP = "sweep"
    CONVERTER = "converter"


def recognise(folder: Path) -> tuple[Kind, Checksums] | None:
    """What the folder is, and which of its files are ftcli's."""

    def present(*names: str) -> Checksums:
        return dict.fromkeys(name for name in names if (folder / name).is_file())

    if folder.name.startswith("step-") and "progress.json" in (checksums := _object(folder / "checksums.json")):
        own = {"checksums.json": zlib.crc32(json.dumps(checksums).encode())}  # as a checkpoint writes it
        return Kind.CHECKPOINT, {name: checksums[name] for name in checksums if "/" not in name} | own
    if state := _run(folder):
        samples = ["samples.jsonl"] * (state["recipe"]["trainer"]["type"] in ("gkd", "grpo"))
        return Kind.RUN, present("run.json", "recipe.yaml", "metrics.jsonl", "reference.safetensors", *samples)
    if folder.parent.name == "evaluations" and "generated_rows" in _object(folder / "summary.json"):
        return Kind.EVALUATION, present("summary.json", "predictions.jsonl")
    if folder.parent.name == "trackers" and _run(folder.parent.parent):
        return Kind.TRACKER, present("id", *(path.name for path in folder.glob("events.out.tfevents.*")))
    card = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    if b"trained with ftcli" in card and MANIFEST.encode() not in card:  # later cards name it
        is_export = b"A merged LoRA" in card or (folder.name == "export" and _run(folder.parent))
        names = [name for name in files_in(folder) if MODEL_FILE.fullmatch(name)]
        return Kind.EXPORT if is_export else Kind.MODEL, present("README.md", *names)
    return None


def _run(folder: Path) -> dict[str, Any]:
    state = _object(folder / "run.json")
    return state if {"format_version", "fingerprints", "recipe"} <= state.keys() else {}


def _object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}
