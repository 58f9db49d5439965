"""Warns when a recipe goes on training a run's model with prompts that are built otherwise than in that run."""

import os
from collections.abc import Iterator
from pathlib import Path

from ftcli.data.cache.splits import Split
from ftcli.recipe import template
from ftcli.recipe.schema import Recipe
from ftcli.runs.folder import RunFolder


def other_templates(recipe: Recipe, train: Split, chat_template: str | None) -> Iterator[str]:
    """`chat_template` is the text of the one in use. Columns may have other names: only the fixed words count."""
    key = "adapter.path" if "adapter.path" in recipe.models() else "base_model"
    model = Path(recipe.models()[key])
    if not (os.path.isabs(model) and model.name == "model" and (state := RunFolder(model.parent).state())):
        return
    earlier = state.identity.recipe
    if not state.has_chats:
        return
    saved = model / "chat_template.jinja"
    used = (
        saved.read_text(encoding="utf-8") if saved.is_file() and earlier.preprocessing.chat_template != "none" else None
    )
    systems = {text for share in train.shares for text in share.origin.store.summary.systems}
    differences = {
        "chat template": used != chat_template,
        "chat_template_args": earlier.preprocessing.chat_template_args != recipe.preprocessing.chat_template_args,
        "system message": len(state.systems) == 1 and bool(systems - set(state.systems)),
        "prompt template": bool(_fixed_words(recipe) - _fixed_words(earlier)),
    }
    if names := [name for name, differs in differences.items() if differs]:
        fix = f"`ftcli init DATA --from-run {model.parent}` carries those over"
        yield f"{key} was trained with another {' and '.join(names)}. If that is not meant, {fix}"


def _fixed_words(recipe: Recipe) -> set[tuple[str, ...]]:
    sources = (recipe.data.completed(source) for _, source in recipe.data.sources("train"))
    return {template.split(source.prompt or "{prompt}")[::2] for source in sources if not source.text}
