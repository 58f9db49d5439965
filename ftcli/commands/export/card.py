"""An export's model card. It may be published, so it has no local path, no URL and nothing of a row."""

import json
import os
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import yaml
from huggingface_hub import metadata_load

from ftcli.commands.trained import Stored
from ftcli.model.carrying import base_file
from ftcli.recipe.locations import PLACE_KEYS
from ftcli.recipe.urls import without_secrets
from ftcli.results import Exported, Interval
from ftcli.runs.history import History

CARD = "README.md"
_EVALUATION = "## Evaluation"


def export_card(stored: Stored, export: Exported, code: str | None) -> str:
    """`code` is Python that loads it."""
    recipe = stored.recipe
    kind = "A merged LoRA fine-tune of" if recipe.adapter else "A full fine-tune of"
    kind = "A LoRA adapter for" if export["adapter_only"] else "A reward model from" if stored.scores else kind
    data = ", ".join(f"`{_name(source.path)}`" for _, source in recipe.data.sources("train"))
    header = _header(stored, export)
    sections = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---",
        f"{kind} `{_name(stored.state.recipe['base_model']['name'])}`, tuned with ftcli ({recipe.trainer.type}) "
        f"on {data} for {stored.step:,} steps of {recipe.trainer.batch_size} records.",
        f"The base model's licence is `{header['license']}`." if "license" in header else "",
        "## Use",
        "```sh\n" + "\n".join(export["serve"]) + "\n```" if export["serve"] else "",
        f"```python\n{code}\n```" if code else "",
        "The reward is `logits[:, 0]`, for the tokens of the whole conversation." if stored.scores else "",
        _for_clients(export),
        "## Recipe",
        f"Keys that are not listed have their defaults.\n\n```yaml\n{_public_recipe(stored)}```",
    ]
    return with_evaluation("\n\n".join(filter(None, sections)) + "\n", stored)


def _for_clients(export: Exported) -> str:
    if not export["client_sends"]:
        return "A client sends only its text." if export["baked"] else ""
    return "To prompt it as training did, a client sends:\n\n" + "\n".join(f"- {x}" for x in export["client_sends"])


def _header(stored: Stored, export: Exported) -> dict[str, Any]:
    """The Hub's metadata. The licence is the one that the base model's own card states."""
    library = "gguf" if export["file"] else "peft" if export["adapter_only"] else "transformers"
    task = "text-classification" if stored.scores else "text-generation"
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": task, "tags": ["ftcli"]}
    if not os.path.isabs(name := stored.state.recipe["base_model"]["name"]):
        header |= {"base_model": name, "base_model_relation": "adapter" if export["adapter_only"] else "finetune"}
    with suppress(ValueError, yaml.YAMLError):
        theirs = metadata_load(card) or {} if (card := base_file(stored.recipe.base_model, CARD)) else {}
        header |= {key: theirs[key] for key in ("license", "license_name", "license_link") if key in theirs}
    return header


def _name(place: str) -> str:
    """A Hub id as it is. Of a path or a URL, only the last part."""
    return PurePosixPath(without_secrets(place)).name if os.path.isabs(place) or "://" in place else place


def _public_recipe(stored: Stored) -> str:
    """Without where it ran, and without the values of data.map, which come from the rows."""

    def cleaned(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: cleaned(inner, name) for name, inner in value.items() if name not in ("map", "url")}
        if isinstance(value, list):
            return [cleaned(item, key) for item in value]
        return _name(value) if isinstance(value, str) and key in PLACE_KEYS else value

    recipe = stored.state.identity.recipe
    plain = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"output_dir", "trackers", "engine"})
    for section in ("trainer", "optimizer", "adapter"):
        if part := getattr(recipe, section):
            plain[section] = {"type": str(part.type), **plain.get(section, {})}
    return yaml.safe_dump(cleaned(plain, ""), sort_keys=False, allow_unicode=True, width=120)


def with_evaluation(card: str, stored: Stored) -> str:
    """Ends the card with the latest `ftcli evaluate` of these weights, or else with training's own evaluation."""
    rows = _evaluated(stored) or _evaluated_in_training(stored)
    start = card.partition(f"\n{_EVALUATION}\n")[0]
    return "\n".join([start, _EVALUATION, "", *rows, ""]) if rows else start


def _evaluated(stored: Stored) -> list[str]:
    def cell(one: Interval) -> str:
        return "{value:.4g} ({low:.4g} to {high:.4g})".format(**one)

    for number in sorted(stored.folder.evaluation_numbers(), reverse=True):
        with suppress(OSError, ValueError):
            summary = json.loads((stored.folder.evaluations / str(number) / "summary.json").read_bytes())
            if summary["step"] == stored.step and not summary.get("against"):
                metrics = summary["metrics"].items()
                rows = [f"| {name} | {cell(sides['base'])} | {cell(sides['tuned'])} |" for name, sides in metrics]
                about = f"On {summary['rows']:,} rows, before it was exported, with 95% intervals."
                return [about, "", "| Metric | Base | Tuned |", "|---|---|---|", *rows]
    return []


def _evaluated_in_training(stored: Stored) -> list[str]:
    return History(stored.recipe.trainer, stored.folder.metrics()).before_and_after(stored.step)
