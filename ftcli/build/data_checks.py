"""Compares a recipe with its tokenised rows: warns of what may not be meant, and refuses keys that have no effect."""

import os
from collections.abc import Iterator
from pathlib import Path

from ftcli.build.data import DataSummary
from ftcli.build.run_models import RunModels
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split
from ftcli.data.checks import missing_tools
from ftcli.errors import InputError, listing
from ftcli.model.positions import rope_group
from ftcli.recipe import template
from ftcli.recipe.data import Task
from ftcli.recipe.rewards import Judge, Model
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Kto, TrainVision
from ftcli.runs.folder import RunFolder


def data_warnings(recipe: Recipe, models: RunModels, data: DataSummary) -> Iterator[str]:
    """Yields what the user should know of the rows before training on them."""
    yield from findings.warnings(data.preview, data.eval, recipe.trainer.task)
    yield from models.base.warnings
    if models.has_chats:
        yield from _other_templates(recipe, data.preview, models.merger.renderer.template)
    if recipe.trainer.task == Task.REWARDED:
        lengths = data.preview.used_column("longest")
        config = models.base.text_config
        longest = min(int(lengths.max()) + recipe.trainer.longest_sample, models.merger.cap or 2**31)
        if rope_group(config, int(lengths.min())) != rope_group(config, longest):
            yield "RoPE changes within a sample's length here, so early tokens are not scored as they were drawn"
    judges = [*recipe.trainer.reward_specs, *recipe.evaluation.metrics]
    if models.base.sees_images and any(isinstance(one, Judge | Model) for one in judges):
        yield "A judge or a reward model is shown the rows' text, and not their images"
    if data.expert is not None:
        yield from findings.losses(data.expert)
    if isinstance(recipe.trainer, Kto):
        yield from _imbalance(recipe.trainer, data.preview)
    if models.has_chats and (plain := models.merger.tokens.plain_markers(models.merger.renderer.sample)):
        fix = "list them in preprocessing.new_special_tokens"
        yield f"The chat template writes {listing(plain)}, which the tokenizer has no token for; {fix}"
    for conflict in missing_tools(recipe.data, {key: one.found for key, one in data.origins.items()}):
        yield f"{conflict.key}: {conflict.cause}"  # of a source that `validate` could not read
    for key, steps in _counts_of_steps(recipe).items():
        if isinstance(steps, int) and steps > data.steps:
            yield f"{key} is {steps} steps and the run only {data.steps}"


def require_keys_in_effect(recipe: Recipe, models: RunModels, data: DataSummary) -> None:
    """Raises for a key that these rows give nothing to do."""
    for name in () if models.has_chats else recipe.preprocessing.only_for_chats():
        raise InputError(f"preprocessing.{name} has no effect on raw text.\n  Remove it.")
    if recipe.preprocessing.split_documents is not None and not models.has_text:
        raise InputError("preprocessing.split_documents has no effect: no row is raw text.\n  Remove it.")
    _require_mapped_columns(data)
    _require_images_for_their_keys(recipe, models, data)


def _require_mapped_columns(data: DataSummary) -> None:
    """A row need not have a column that data.map names, but some row must."""
    origins = data.origins.values()
    found = {name for origin in origins for name in origin.store.summary.mapped}
    for name in (name for origin in origins for name in origin.source.map or () if name not in found):
        raise InputError(f"data.map: no row has a column {name}.\n  Correct the name.")


def _require_images_for_their_keys(recipe: Recipe, models: RunModels, data: DataSummary) -> None:
    """A row need not have an image, but if a key is about them, some row must."""
    is_trained_on = any(split is not None and split.has_images for split in (data.preview, data.expert))
    idle = {
        "data.images": any(origin.source.images for origin in data.origins.values()) and not models.base.sees_images,
        "preprocessing.max_image_pixels": recipe.preprocessing.max_image_pixels and not models.base.sees_images,
        "data.shuffle: by_image": recipe.data.shuffle == "by_image" and not is_trained_on,
        "trainer.train_vision": recipe.trainer.train_vision != TrainVision.NONE and not is_trained_on,
    }
    for key in filter(idle.get, idle):
        raise InputError(f"{key} has no effect: no row has an image.\n  Check data.images, or remove the key.")


def _counts_of_steps(recipe: Recipe) -> dict[str, object]:
    trainer = recipe.trainer
    counts = {"optimizer.warmup": recipe.optimizer.warmup, "optimizer.decay": recipe.optimizer.decay}
    chord = trainer.expert_mixing
    counts |= {f"trainer.chord.{name}": getattr(chord, name) for name in ("warmup", "decay") if chord}
    return {**counts, "trainer.eval_every": trainer.eval_every, "trainer.save_every": trainer.save_every}


def _imbalance(options: Kto, train: Split) -> Iterator[str]:
    good = findings.good_rows(train)
    bad = len(train) - good
    if not good or not bad:
        yield f"Every train row is labelled {'good' if good else 'bad'}"
    elif not 0.5 <= good * options.good_weight / (bad * options.bad_weight) <= 2:
        key, even = (
            ("bad", good * options.good_weight / bad) if good > bad else ("good", bad * options.bad_weight / good)
        )
        yield f"{good:,} rows are good and {bad:,} bad; trainer.{key}_weight {even:.3g} would give both the same weight"


def _other_templates(recipe: Recipe, train: Split, chat_template: str | None) -> Iterator[str]:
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
    differences = {
        "chat template": used != chat_template,
        "chat_template_args": earlier.preprocessing.chat_template_args != recipe.preprocessing.chat_template_args,
        "system message": len(state.systems) == 1 and bool(set(train.systems) - set(state.systems)),
        "prompt template": bool(_fixed_words(recipe) - _fixed_words(earlier)),
    }
    if names := [name for name, differs in differences.items() if differs]:
        fix = f"`ftcli init DATA --from-run {model.parent}` carries those over"
        yield f"{key} was trained with another {' and '.join(names)}. If that is not meant, {fix}"


def _fixed_words(recipe: Recipe) -> set[tuple[str, ...]]:
    sources = (recipe.data.completed(source) for _, source in recipe.data.sources("train"))
    return {template.split(source.prompt or "{prompt}")[::2] for source in sources if not source.text}
