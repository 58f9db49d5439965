"""An export's model card. It may be published, so it is built from `public_recipe` and `public_metrics` alone."""

import os
from contextlib import suppress
from typing import Any

import yaml
from huggingface_hub import metadata_load

from ftcli.commands.saved_run import SavedRun
from ftcli.disk.fingerprint import WEIGHTS
from ftcli.masking import MASK
from ftcli.model.carrying import base_file
from ftcli.recipe.privacy import public_name, public_recipe
from ftcli.results import Exported, Interval
from ftcli.runs.evaluations import UNCHECKED, SavedEvaluation, public_metrics, saved_evaluations, training_table
from ftcli.runs.history import History

CARD = "README.md"
_EVALUATION = "## Evaluation"


def export_card(stored: SavedRun, export: Exported, code: str | None) -> str:
    """`code` is Python that loads it."""
    recipe = stored.recipe
    kind = "A merged LoRA fine-tune of" if recipe.adapter else "A full fine-tune of"
    kind = "A LoRA adapter for" if export["adapter_only"] else "A reward model from" if stored.scores else kind
    data = ", ".join(f"`{public_name(source.path)}`" for _, source in recipe.data.sources("train"))
    header = _header(stored, export)
    shown_recipe = public_recipe(stored.state.identity.recipe)
    sections = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---",
        f"{kind} `{public_name(stored.state.recipe['base_model']['name'])}`, tuned with ftcli ({recipe.trainer.type}) "
        f"on {data} for {stored.step:,} steps of {recipe.trainer.batch_size} records.",
        f"The base model's licence is `{header['license']}`." if "license" in header else "",
        "## Use",
        "```sh\n" + "\n".join(export["serve"]) + "\n```" if export["serve"] else "",
        f"```python\n{code}\n```" if code else "",
        "The reward is `logits[:, 0]`, for the tokens of the whole conversation." if stored.scores else "",
        _for_clients(export),
        "## Recipe",
        f"Keys that are not listed have their defaults, and `{MASK}` stands for a value that is not published.",
        f"```yaml\n{yaml.safe_dump(shown_recipe, sort_keys=False, allow_unicode=True, width=120)}```",
    ]
    return with_evaluation("\n\n".join(filter(None, sections)) + "\n", stored)


def _for_clients(export: Exported) -> str:
    if not export["client_sends"]:
        return "A client sends only its text." if export["baked"] else ""
    return "To prompt it as training did, a client sends:\n\n" + "\n".join(f"- {x}" for x in export["client_sends"])


def _header(stored: SavedRun, export: Exported) -> dict[str, Any]:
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


def with_evaluation(card: str, stored: SavedRun) -> str:
    """Ends the card with these weights' scores, by `ftcli evaluate` or else by training. Checked rows come first."""
    evaluations = [
        saved
        for saved in saved_evaluations(stored.folder)
        if saved.weights == stored.fingerprint[WEIGHTS] and not saved.flaw and not saved.summary["against"]
    ]
    rows = training_table(stored.state, History(stored.recipe.trainer, stored.folder.metrics()), stored.step)
    if evaluations and not (rows and evaluations[0].is_unchecked):
        rows = _table(evaluations[0], public_metrics(stored.recipe))
    start = card.partition(f"\n{_EVALUATION}\n")[0]
    return "\n".join([start, _EVALUATION, "", *rows, ""]) if rows else start


def _table(saved: SavedEvaluation, shown: set[str]) -> list[str]:
    which = "of the recipe's `data.eval`" if saved.summary.get("is_data_eval") else "from outside the recipe"
    about = f"On {saved.summary['rows']:,} rows {which}, before it was exported, with 95% intervals."
    if sampling := saved.summary["sampling"]:
        about += f" Answers had at most {sampling['max_new_tokens']:,} tokens."
    if saved.is_unchecked:
        about += f" {UNCHECKED}"
    metrics = {name: sides for name, sides in saved.summary["metrics"].items() if name in shown}
    rows = [f"| {name} | {_cell(sides['base'])} | {_cell(sides['tuned'])} |" for name, sides in metrics.items()]
    return [about, "", "| Metric | Base | Tuned |", "|---|---|---|", *rows]


def _cell(interval: Interval) -> str:
    return "{value:.4g} ({low:.4g} to {high:.4g})".format(**interval)
