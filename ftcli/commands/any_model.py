"""Opens whatever a command is given as its model: a run, a recipe, a folder, an adapter, a Hub name or a server.

A model with no recipe gets one. That is the recipe of the run that exported it, or of a model that it is compared
with, or else one without templates, under which the rows must be in a known data format.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ftcli.build.data import prepare
from ftcli.build.run_models import frozen_head
from ftcli.commands.doctor.random_models import byte_tokenizer, llama
from ftcli.commands.given import ModelLike, is_recipe, is_url, recipe_of
from ftcli.commands.model_source import ModelSource, for_one_process, lent
from ftcli.commands.saved_run import SavedRun, open_saved_run
from ftcli.commands.train import data_facts
from ftcli.data.encode.chat_template import arguments_taken
from ftcli.disk import cache
from ftcli.disk.kinds import Kind
from ftcli.disk.manifest import manifest_of
from ftcli.disk.staging import json_object
from ftcli.errors import InputError, first_line
from ftcli.masking import without_secrets
from ftcli.model.base import ModelInfo, config_alone, explained, open_base, with_adapter
from ftcli.model.carrying import base_file
from ftcli.model.heads import Classifier, Embedder, Head, head_for, is_classifier, stored_head
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe.data import Data, Preprocessing, Source
from ftcli.recipe.flags import model_of
from ftcli.recipe.models import BaseModel, ContinuedLora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Classify, Embed, Pooling, Precision, Problem, Rerank, Reward, Trainer
from ftcli.runs.folder import find_run, not_a_run, owner_of
from ftcli.runs.state import DataFacts
from ftcli.serving.baking import has_baked_prompt

_KEY = "MODEL"  # what messages call it
_NO_DATA = Data(train=Source(path=os.devnull))
_ENDLESS = 1 << 30  # tokens of context


def open_source(
    given: ModelLike, base_model: Path | None, observer: Observer, like: ModelSource | None = None
) -> ModelSource:
    """Opens a model of any kind, without its weights. One that has no recipe builds its prompts as `like` does.

    `base_model` says where the base of a run, a recipe or an adapter is now.
    """
    if is_recipe(given):
        return _untrained(given, base_model, observer)
    if is_url(given):
        return _served(str(given), like)
    if is_run(given):
        return open_saved_run(Path(str(given)), base_model, observer.warn)
    return _without_recipe(given, base_model, like)


def is_run(given: ModelLike) -> bool:
    """Returns whether a command's MODEL is a run, its model/ or one of its checkpoints."""
    return not isinstance(given, Mapping) and os.path.isdir(given) and find_run(Path(given)) is not None


def weights_of(given: ModelLike) -> tuple[BaseModel, ContinuedLora | None]:
    """Returns the model that a name, a folder or a mapping with a name stands for. An adapter comes with its base."""
    spec = model_of(given)
    _require_model(spec, Path(given) if isinstance(given, str | os.PathLike) else Path(spec.name))
    with explained(spec, _KEY):
        config = base_file(spec, "adapter_config.json")
        if config is None:
            return spec, None
        folder = Path(spec.name if spec.is_local else snapshot_download(spec.name, revision=spec.revision))
    settings = json_object(config)
    base_name = settings.get("base_model_name_or_path") or os.devnull
    base = BaseModel.model_validate(dict(spec) | {"name": base_name, "revision": settings.get("revision")})
    return base, ContinuedLora(path=folder)


def _require_model(spec: BaseModel, written: Path) -> None:
    """Raises if a name is neither a model's folder nor likely to be on the Hub."""
    folder = Path(spec.name)
    if not spec.is_local:
        is_mistyped_path = written.parent.is_dir() if written.parent.name else Path("runs", written).is_dir()
        if is_mistyped_path:
            raise not_a_run(written)
    elif not folder.exists() and re.match(r"[\w.-]+:\d+(/|$)|[\w.-]+\.\w+/v1", str(written)):
        raise InputError(f"{written} does not exist.\n  For a server, write http://{written}, or https://.")
    elif not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        for file in [folder] if folder.suffix == ".gguf" else folder.glob("*.gguf"):
            fix = f"Serve it, as with llama-server -m {file}, and give its URL, such as http://localhost:8080/v1."
            raise InputError(f"{written} is a GGUF model, which only a server reads.\n  {fix}")
        raise not_a_run(written, "a run or a model: it has neither a run.json that ftcli wrote nor a config.json")


def _untrained(given: ModelLike, base_model: Path | None, observer: Observer) -> ModelSource:
    """Opens the model that a recipe starts from. Its training rows give the labels and the system message."""
    written = recipe_of(given, (), machine=False, data=False)
    recipe = for_one_process(written.model_copy(update={"trainer": written.trainer.resolved()}), base_model)
    name = recipe.base_model.name if isinstance(given, Mapping) else str(given)
    is_scorer = isinstance(head_for(recipe.trainer), Classifier)
    if is_scorer and not is_classifier(config_alone(recipe.base_model).config):
        raise InputError(f"{name} gives no scores before it is trained.\n  Train it, and give the run.")
    recipe = _pinned(recipe)
    try:
        models, data = prepare(recipe, observer)
    except InputError as error:  # they may be the rows that are about to be made
        observer.warn(f"Going on without the training rows of {name}: {first_line(error)}")
        return ModelSource(name=name, recipe=recipe, state=DataFacts())
    recipe = recipe.model_copy(update={"trainer": models.classes or recipe.trainer})
    facts = DataFacts(fingerprints=data.fingerprints, **data_facts(recipe, models, data, []))
    return ModelSource(name=name, recipe=recipe, state=facts, steps=data.steps)


def _pinned(recipe: Recipe) -> Recipe:
    """Returns the recipe with each model from the Hub pinned to its commit. It raises if one cannot be opened."""
    base = open_base(recipe.base_model, head_for(recipe.trainer))
    frozen = {key: open_base(spec, frozen_head(spec), key) for key, spec in recipe.frozen_models().items()}
    revisions = {key: info.spec.revision for key, info in frozen.items()}
    return recipe.updated("base_model", revision=base.spec.revision).with_revisions(revisions)


def _without_recipe(given: ModelLike, base_model: Path | None, like: ModelSource | None) -> ModelSource:
    """Opens a model or an adapter that is in a folder or on the Hub."""
    written = model_of(given)
    name = written.name if isinstance(given, Mapping) or str(given).startswith("{") else str(given)
    spec, adapter = weights_of(given)
    if base_model and not adapter:
        raise InputError(f"--base-model: {name} is a whole model, and has no base.\n  Leave the flag out.")
    recipe = for_one_process(Recipe(base_model=spec, adapter=adapter, data=_NO_DATA), base_model)
    info = _info(recipe, name, like)
    template = str(info.tokenizer.chat_template or "")
    if info.head:
        recipe = recipe.model_copy(update={"trainer": _trainer_of(info.head)})
    source = ModelSource(name=name, recipe=recipe, state=DataFacts(), has_baked_prompt=has_baked_prompt(template))

    export = manifest_of(Path(written.name), Kind.EXPORT) if written.is_local else None
    if export and export.files:
        run = _run_behind(Path(written.name), export.made_from, like)
        if run:
            options = run.recipe.preprocessing
            if options.replaces_template or source.has_baked_prompt:  # the export has it
                options = options.model_copy(update={"chat_template": "auto"})
            source = _borrowing(source, run, options)
            facts = source.state.model_copy(update={"stop_ids": run.state.stop_ids})
            return replace(source, state=facts, step=run.step, is_trained=True)
        source = replace(source, lacks_its_run=True)
    if like is None or like.kind != source.kind:
        return source
    if recipe.base_model.name == like.recipe.base_model.name and not adapter:  # so it is asked as its base is
        return _borrowing(source, like, (like.untuned() if isinstance(like, SavedRun) else like.recipe).preprocessing)
    options = _preprocessing_for(like.recipe.preprocessing, template, context_length(info.text_config))
    return _borrowing(source, like, options)


def _trainer_of(head: Head) -> Trainer:
    """Returns the trainer that gives a model this head."""
    if isinstance(head, Embedder):
        return Embed(type="embed")
    if head.problem:
        return Classify(type="classify", problem=head.problem, labels=list(head.labels) or None)
    return Rerank(type="rerank") if head.ranks_passages else Reward(type="reward")


def _head_of(spec: BaseModel, key: str, like: ModelSource | None) -> Head | None:
    """Returns the head that a checkpoint has. Where its files leave that open, it is of the kind that `like` has."""
    config = config_alone(spec, key=key).config
    head = stored_head(spec, config)
    wanted = head_for(like.recipe.trainer) if like else None
    if isinstance(head, Classifier) and not head.labels and isinstance(wanted, Classifier):  # it has one output
        return Classifier(Problem.REGRESSION) if wanted.problem else wanted
    if head is None and isinstance(wanted, Embedder):
        return wanted
    return head


def _info(recipe: Recipe, name: str, like: ModelSource | None) -> ModelInfo:
    """Reads the config and the tokenizer of the recipe's model, with any adapter's."""
    spec = recipe.base_model
    if recipe.adapter and spec.is_local and not os.path.isdir(spec.name):
        raise InputError(
            f"{name} is an adapter, and its base model is not here.\n  Say where it is, with --base-model."
        )
    key = f"The base of {name}" if recipe.adapter else _KEY
    info = open_base(spec, _head_of(spec, key, like), key)
    if isinstance(recipe.adapter, ContinuedLora):
        return with_adapter(info, recipe.adapter.path)
    return info


def _run_behind(export: Path, made_from: Mapping[str, str], like: ModelSource | None) -> SavedRun | None:
    """Returns the run whose weights an export has, if that is `like` or the run whose folder holds the export."""
    runs = [like] if isinstance(like, SavedRun) else []
    owner = owner_of(export)
    if owner:
        with suppress(InputError):  # its model may be gone
            runs.append(open_saved_run(owner.path))
    return next((run for run in runs if run.fingerprint == made_from), None)


def _preprocessing_for(options: Preprocessing, template: str, context: int | None) -> Preprocessing:
    """Returns another model's options for a model with this chat template and context, and no added tokens."""
    cap = options.global_max_sequence_length
    changes: dict[str, Any] = {
        "chat_template": "auto",
        "chat_template_args": arguments_taken(template, options.chat_template_args),
        "new_special_tokens": [],
        "global_max_sequence_length": cap and min(cap, context or cap),
    }
    return options.model_copy(update=changes)


def _borrowing(source: ModelSource, lender: ModelSource, options: Preprocessing) -> ModelSource:
    """Returns the source with the lender's recipe around its weights, so that it gets the lender's prompts."""
    own = source.recipe
    changes: dict[str, Any] = {"base_model": own.base_model, "adapter": own.adapter, "preprocessing": options}
    changes["data"] = source.as_sent(lender.recipe.data)
    recipe = lent(lender.recipe).model_copy(update=changes).updated("trainer", micro_batch_tokens="auto")
    if isinstance(own.trainer, Classify):  # its head has its own labels
        recipe = recipe.updated("trainer", problem=own.trainer.problem, labels=own.trainer.labels)
    if isinstance(own.trainer, Embed) and own.base_model.name != lender.recipe.base_model.name:
        recipe = recipe.updated("trainer", pooling=Pooling.AUTO, query_prompt=None, passage_prompt=None, matryoshka=[])
    if recipe.trainer.precision == Precision.FP16:  # another model may overflow in it
        recipe = recipe.updated("trainer", precision=Precision.AUTO)
    facts = lender.state.model_dump(include=set(DataFacts.model_fields) - {"stop_ids"})
    if source.has_baked_prompt:
        facts["systems"] = []
    return replace(source, recipe=recipe, state=DataFacts(**facts), steps=lender.steps, borrows_recipe=True)


def _served(url: str, like: ModelSource | None) -> ModelSource:
    """Opens a server's model. Its rows are read with the tokenizer of `like`, or else with one of bytes."""
    name = without_secrets(url)
    if like:
        return ModelSource(name=name, recipe=like.tuned(), state=like.state, borrows_recipe=True, is_served=True)
    recipe = Recipe(
        base_model=BaseModel(name=str(_byte_model())),
        data=_NO_DATA,
        preprocessing=Preprocessing(chat_template="chatml_tools"),
    )
    return ModelSource(name=name, recipe=for_one_process(recipe, None), state=DataFacts(), is_served=True)


def _byte_model() -> Path:
    """Returns a folder with a config and a tokenizer of bytes, and no weights.

    Rows are checked and compared as tokens, so a server, whose tokenizer is unknown, needs some tokenizer.
    """
    folder = cache.entry("tokens", "bytes")
    with cache.locked(folder):
        if not (folder / "config.json").is_file():
            with cache.building(folder) as partial:
                byte_tokenizer().save_pretrained(partial)
                config = llama("tiny")
                config.max_position_embeddings = _ENDLESS
                config.save_pretrained(partial)
    return folder
