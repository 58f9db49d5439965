"""Compares a recipe with its tokenised rows: warns of what may not be meant, and refuses keys that have no effect."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from ftcli.build.data import DataSummary
from ftcli.build.labels import label_warnings
from ftcli.build.run_models import RunModels
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split
from ftcli.data.checks import missing_tools
from ftcli.errors import InputError, listing
from ftcli.model.positions import rope_group
from ftcli.model.structure import expert_count
from ftcli.recipe import template
from ftcli.recipe.data import Task
from ftcli.recipe.load import flattened
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.rewards import Judge, Model
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Kto, TrainVision
from ftcli.runs.folder import RunFolder


def data_warnings(recipe: Recipe, models: RunModels, data: DataSummary) -> Iterator[str]:
    """Yields what the user should know of the rows before training on them."""
    yield from findings.warnings(data.preview, data.eval, recipe.trainer.task)
    yield from models.base.warnings
    if models.classes:
        yield from label_warnings(models.base, models.classes, data.preview, data.eval)
    if models.has_chats:
        yield from _other_templates(recipe, data.preview, models.merger.renderer.template)
    yield from _other_rounding(recipe, bool(expert_count(models.base.config)))
    if recipe.trainer.task == Task.REWARDED and _rope_changes_within_samples(recipe, models, data.preview):
        yield (
            "This model's RoPE scaling changes with length, so training scores a long sample's early tokens "
            "differently from how they were sampled"
        )
    judges = [*recipe.trainer.reward_specs, *recipe.evaluation.metrics]
    if models.base.sees_images and any(isinstance(spec, Judge | Model) for spec in judges):
        yield "A judge or a reward model sees only the rows' text, and not their images"
    if data.expert is not None:
        yield from findings.losses(data.expert)
    if isinstance(recipe.trainer, Kto):
        yield from _imbalance(recipe.trainer, data.preview)
    plain = models.has_chats and models.merger.tokens.plain_markers(models.merger.renderer.sample)
    if plain:
        fix = "list them in preprocessing.new_special_tokens"
        yield f"The chat template writes {listing(plain)}, which the tokenizer has no token for; {fix}"
    for conflict in missing_tools(recipe.data, {key: origin.found for key, origin in data.origins.items()}):
        yield f"{conflict.key}: {conflict.cause}"  # of a source that `validate` could not read
    for key, steps in _counts_of_steps(recipe).items():
        if isinstance(steps, int) and steps > data.steps:
            yield f"{key} is {steps} steps, but the run has only {data.steps}"


def require_keys_in_effect(recipe: Recipe, models: RunModels, data: DataSummary) -> None:
    """Raises if the recipe sets a key that has no effect on these rows."""
    chat_keys = list(recipe.preprocessing.only_for_chats())
    if chat_keys and models.has_text and not models.has_chats:
        raise InputError(f"preprocessing.{chat_keys[0]} has no effect on raw text.\n  Remove it.")
    if recipe.preprocessing.split_documents is not None and not models.has_text:
        raise InputError("preprocessing.split_documents has no effect: no row is raw text.\n  Remove it.")
    _require_mapped_columns(data)
    _require_images_for_their_keys(recipe, models, data)


def _require_mapped_columns(data: DataSummary) -> None:
    """Raises if data.map names a column that no row at all has."""
    origins = data.origins.values()
    found = {name for origin in origins for name in origin.store.summary.mapped}
    for origin in origins:
        for name in origin.source.map or ():
            if name not in found:
                raise InputError(f"data.map: no row has a column {name}.\n  Correct the name.")


def _require_images_for_their_keys(recipe: Recipe, models: RunModels, data: DataSummary) -> None:
    """Raises if a key about images is set, and no row that it applies to has one."""
    is_trained_on = any(split is not None and split.has_images for split in (data.preview, data.expert))
    idle = {
        "data.images": any(origin.source.images for origin in data.origins.values()) and not models.base.sees_images,
        "preprocessing.max_image_pixels": recipe.preprocessing.max_image_pixels and not models.base.sees_images,
        "data.shuffle: by_image": recipe.data.shuffle == "by_image" and not is_trained_on,
        "trainer.train_vision": recipe.trainer.train_vision != TrainVision.NONE and not is_trained_on,
    }
    for key, is_idle in idle.items():
        if is_idle:
            raise InputError(f"{key} has no effect: no row has an image.\n  Check data.images, or remove the key.")


def _rope_changes_within_samples(recipe: Recipe, models: RunModels, prompts: Split) -> bool:
    """Returns whether the model's RoPE differs between the shortest prompt and the longest prompt with its sample."""
    lengths = prompts.used_column("longest")
    longest = min(int(lengths.max()) + recipe.trainer.longest_sample, models.merger.cap or 2**31)
    config = models.base.text_config
    return rope_group(config, int(lengths.min())) != rope_group(config, longest)


def _counts_of_steps(recipe: Recipe) -> dict[str, object]:
    """Returns the settings that may be a number of steps, by key."""
    trainer = recipe.trainer
    counts = {"optimizer.warmup": recipe.optimizer.warmup, "optimizer.decay": recipe.optimizer.decay}
    chord = trainer.expert_mixing
    if chord:
        counts |= {"trainer.chord.warmup": chord.warmup, "trainer.chord.decay": chord.decay}
    return {**counts, "trainer.eval_every": trainer.eval_every, "trainer.save_every": trainer.save_every}


def _imbalance(options: Kto, train: Split) -> Iterator[str]:
    """Yields a warning if the good or the bad rows, with their weights, outweigh the others more than twice."""
    good = findings.good_rows(train)
    bad = len(train) - good
    if not good or not bad:
        yield f"Every train row is labelled {'good' if good else 'bad'}"
    elif not 0.5 <= good * options.good_weight / (bad * options.bad_weight) <= 2:
        if good > bad:
            fix = f"trainer.bad_weight {good * options.good_weight / bad:.3g}"
        else:
            fix = f"trainer.good_weight {bad * options.bad_weight / good:.3g}"
        yield f"{good:,} rows are good and {bad:,} bad; setting {fix} would give both labels the same total weight"


def _other_templates(recipe: Recipe, train: Split, chat_template: str | None) -> Iterator[str]:
    """Yields a warning if the recipe goes on training a run's model, and builds its prompts otherwise than that run.

    `chat_template` is the text of the template in use.
    """
    key = "adapter.path" if "adapter.path" in recipe.models() else "base_model"
    model = Path(recipe.models()[key])
    if not os.path.isabs(model) or model.name != "model":
        return
    state = RunFolder(model.parent).state()
    if not state or not state.has_chats:
        return
    earlier = state.identity.recipe
    saved = model / "chat_template.jinja"
    earlier_template = None
    if saved.is_file() and earlier.preprocessing.chat_template != "none":
        earlier_template = saved.read_text(encoding="utf-8")
    differences = {
        "chat template": earlier_template != chat_template,
        "chat_template_args": earlier.preprocessing.chat_template_args != recipe.preprocessing.chat_template_args,
        "system message": len(state.systems) == 1 and bool(set(train.systems) - set(state.systems)),
        "prompt template": bool(_fixed_words(recipe) - _fixed_words(earlier)),
    }
    names = [name for name, differs in differences.items() if differs]
    if names:
        fix = f"`ftcli init DATA --from-run {model.parent}` copies the earlier run's settings"
        yield f"{key} was trained with another {' and '.join(names)}. If that is not meant, {fix}"


def _other_rounding(recipe: Recipe, has_experts: bool) -> Iterator[str]:
    """Yields a warning if a run's adapter is trained further on a base that is rounded in another way."""
    if not isinstance(recipe.adapter, ContinuedLora) or recipe.adapter.path.name != "model":
        return
    state = RunFolder(recipe.adapter.path.parent).state()
    if not state:
        return
    keys = ["base_model.quantization", "base_model.quantize_embeddings", "trainer.quantize_for"]
    if has_experts and recipe.base_model.quantization:
        keys.append("base_model.quantize_experts")
    before, now = flattened(state.identity.recipe), flattened(recipe)
    settings = [f"{key}={json.dumps(before.get(key))}" for key in keys if before.get(key) != now.get(key)]
    if settings:
        yield (
            f"adapter.path was trained on a base model with another quantisation. To match it, set {' '.join(settings)}"
        )


def _fixed_words(recipe: Recipe) -> set[tuple[str, ...]]:
    """Returns the text around the columns in each prompt template, so that the columns' names do not count."""
    sources = (recipe.data.completed(source) for _, source in recipe.data.sources("train"))
    return {template.split(source.prompt or "{prompt}")[::2] for source in sources if not source.text}
