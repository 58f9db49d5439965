"""Builds the data: tokenised splits, their order and the schedule. It loads no weights, so the dry run uses it too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftcli.build.agent import describe_tools, with_tools
from ftcli.build.continuing import other_templates
from ftcli.build.tokenizer import base_and_merger, merger_for, reward_example, reward_merger
from ftcli.data.cache import findings
from ftcli.data.cache.splits import Split, build_splits
from ftcli.data.cache.tokenising import Tokenised, Tokeniser
from ftcli.data.checks import missing_tools
from ftcli.data.dataset import Order
from ftcli.data.encode.merging import Merger
from ftcli.data.encode.rendering import end_of_text
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.stream_reader import SamplingTokeniser
from ftcli.errors import InputError, listing
from ftcli.model.base import ModelInfo, is_classifier, open_base
from ftcli.model.positions import context_length, rope_group
from ftcli.model.vision import placeholder_id
from ftcli.observer import Observer
from ftcli.optim.schedules import LearningRate, in_steps
from ftcli.recipe.data import Task
from ftcli.recipe.rewards import Judge, Model
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Gkd, Kto, TrainVision
from ftcli.rewards.toolbox import Description
from ftcli.rewards.trial import require_answers

WSD_DECAY = 0.2


@dataclass(frozen=True)
class Prepared:
    """Everything that can be known without the weights."""

    recipe: Recipe
    base: ModelInfo
    frozen_models: dict[str, ModelInfo]  # see Recipe.consulted
    merger: Merger
    train: Split  # of a stream, only a sample, which `order` is for too
    eval: Split | None
    expert: Split | None
    order: Order
    rate: LearningRate
    tools: Description | None  # of an agent
    tokeniser: SamplingTokeniser

    @property
    def splits(self) -> list[Split]:
        return [self.train] if self.eval is None else [self.train, self.eval]

    @property
    def origins(self) -> dict[str, Tokenised]:
        return {share.origin.key: share.origin for split in self.splits for share in split.shares}

    @property
    def fingerprints(self) -> dict[str, Any]:
        """The digest of each source's contents, by its key."""
        found: dict[str, Any] = {key: origin.fingerprint for key, origin in self.origins.items()}
        if self.expert:
            found["trainer.chord.expert"] = [share.origin.fingerprint for share in self.expert.shares]
        return found

    @property
    def has_chats(self) -> bool:
        return any(origin.store.summary.shapes.keys() - {RAW_TEXT} for origin in self.origins.values())

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch * self.recipe.trainer.updates_per_batch

    @property
    def has_text(self) -> bool:
        return any(RAW_TEXT in origin.store.summary.shapes for origin in self.origins.values())

    @property
    def stop_ids(self) -> list[int]:
        """The stop tokens that the data trains, the usual one first."""
        for_chats = self.merger.renderer.stop_ids if self.has_chats else []
        return list(dict.fromkeys(for_chats + ([end_of_text(self.merger.tokens)] if self.has_text else [])))

    def warnings(self) -> Iterator[str]:
        yield from findings.warnings(self.train, self.eval, self.recipe.trainer.task)
        yield from self.base.warnings
        if self.has_chats:
            yield from other_templates(self.recipe, self.train, self.merger.renderer.template)
        if self.recipe.trainer.task == Task.REWARDED:
            lengths = self.train.column("longest")[self.train.used]
            config = self.base.text_config
            longest = min(int(lengths.max()) + self.recipe.trainer.longest_sample, self.merger.cap or 2**31)
            if rope_group(config, int(lengths.min())) != rope_group(config, longest):
                yield "RoPE changes within a sample's length here, so early tokens are not scored as they were drawn"
        judges = [*self.recipe.trainer.reward_specs, *self.recipe.evaluation.metrics]
        if self.base.sees_images and any(isinstance(one, Judge | Model) for one in judges):
            yield "A judge or a reward model is shown the rows' text, and not their images"
        if self.expert is not None:
            yield from findings.losses(self.expert)
        if isinstance(self.recipe.trainer, Kto):
            yield from _imbalance(self.recipe.trainer, self.train)
        if self.has_chats and (plain := self.merger.tokens.plain_markers(self.merger.renderer.sample)):
            fix = "list them in preprocessing.new_special_tokens"
            yield f"The chat template writes {listing(plain)}, which the tokenizer has no token for; {fix}"
        for conflict in missing_tools(self.recipe.data, {key: one.found for key, one in self.origins.items()}):
            yield f"{conflict.key}: {conflict.cause}"  # of a source that `validate` could not read
        for key, steps in self._counts_of_steps().items():
            if isinstance(steps, int) and steps > self.rate.total:
                yield f"{key} is {steps} steps and the run only {self.rate.total}"

    def require_keys_in_effect(self) -> None:
        """Raises for a key that these rows give nothing to do."""
        for name in () if self.has_chats else self.recipe.preprocessing.only_for_chats():
            raise InputError(f"preprocessing.{name} has no effect on raw text.\n  Remove it.")
        if self.recipe.preprocessing.split_documents is not None and not self.has_text:
            raise InputError("preprocessing.split_documents has no effect: no row is raw text.\n  Remove it.")
        self._require_mapped_columns()
        self._require_images_for_their_keys()

    def _require_mapped_columns(self) -> None:
        """A row need not have a column that data.map names, but some row must."""
        origins = self.origins.values()
        found = {name for origin in origins for name in origin.store.summary.mapped}
        for name in (name for origin in origins for name in origin.source.map or () if name not in found):
            raise InputError(f"data.map: no row has a column {name}.\n  Correct the name.")

    def _require_images_for_their_keys(self) -> None:
        """A row need not have an image, but if a key is about them, some row must."""
        recipe = self.recipe
        is_trained_on = any(split is not None and split.has_images for split in (self.train, self.expert))
        idle = {
            "data.images": any(origin.source.images for origin in self.origins.values()) and not self.base.sees_images,
            "preprocessing.max_image_pixels": recipe.preprocessing.max_image_pixels and not self.base.sees_images,
            "data.shuffle: by_image": recipe.data.shuffle == "by_image" and not is_trained_on,
            "trainer.train_vision": recipe.trainer.train_vision != TrainVision.NONE and not is_trained_on,
        }
        for key in filter(idle.get, idle):
            raise InputError(f"{key} has no effect: no row has an image.\n  Check data.images, or remove the key.")

    def _counts_of_steps(self) -> dict[str, object]:
        trainer = self.recipe.trainer
        counts = {"optimizer.warmup": self.rate.warmup, "optimizer.decay": self.recipe.optimizer.decay}
        chord = trainer.expert_mixing
        counts |= {f"trainer.chord.{name}": getattr(chord, name) for name in ("warmup", "decay") if chord}
        return {**counts, "trainer.eval_every": trainer.eval_every, "trainer.save_every": trainer.save_every}


def prepare(recipe: Recipe, observer: Observer) -> Prepared:
    """Tokenises and splits the data, opens the frozen models' configs, and works out the schedule."""
    trainer = recipe.trainer
    optimizer = recipe.optimizer
    task = recipe.trainer.task
    base, merger = base_and_merger(recipe)
    tools = describe_tools(recipe)
    merger = with_tools(merger, tools)
    tokeniser = SamplingTokeniser(merger, task, recipe.data.on_error == "skip", observer)
    train, held_out = build_splits(recipe.data, tokeniser)
    expert = _expert(recipe, base, tools, held_out, observer)
    base = replace(base, sees_images=_has_images(recipe, merger, [train, held_out, expert]))
    if trainer.reward_specs:
        for split in filter(None, (train, held_out)):
            require_answers(trainer.reward_specs, split, merger.tokens)
    longest = max(int(split.column("longest").max()) for split in (train, held_out) if split is not None)
    longest = (merger.cap or longest) if train.is_sample else longest + trainer.longest_sample
    frozen_models = {
        key: _open_frozen(recipe, key, base, min(longest, merger.cap or longest)) for key in recipe.frozen_models()
    }
    for model in frozen_models.values():
        if model.scalar:  # a reward model fails now if it cannot read such rows
            prompt = train[0]
            assert prompt.record is not None
            reward_example(reward_merger(model), model, prompt.source, prompt.record.messages, "An answer.")
    order = order_of(train, recipe, trainer.batch_size)
    total = trainer.max_steps or order.steps(trainer.epochs) * trainer.updates_per_batch
    warmup = in_steps(optimizer.warmup, total)
    decay = in_steps(optimizer.decay or WSD_DECAY, total)
    rate = LearningRate(recipe.learning_rate, optimizer.schedule, total, warmup, decay)
    prepared = Prepared(recipe, base, frozen_models, merger, train, held_out, expert, order, rate, tools, tokeniser)
    if isinstance(trainer, Gkd) and trainer.on_policy and prepared.has_text:
        raise InputError("trainer.on_policy: raw text has no prompt to sample from.\n  Set it to 0.")
    return prepared


def _has_images(recipe: Recipe, merger: Merger, splits: list[Split | None]) -> bool:
    """It raises if the rows have some that the recipe cannot train on."""
    for split in (split for split in splits if split is not None and split.has_images):
        if obstacle := recipe.obstacle_to_images():
            first = split.place(int(np.flatnonzero(split.column("images"))[0]))
            raise InputError(f"{first} has an image, and {obstacle[0]}.\n  {obstacle[1]}")
        assert merger.images is not None
        merger.images.require_limit_in_effect()
        return True
    return False


def order_of(split: Split, recipe: Recipe, batch_size: int) -> Order:
    """The order in which steps of `batch_size` visit a split's rows, with each source's weight."""
    mix = tuple((len(part), part.shares[0].origin.source.weight) for part in split.by_source())
    if split.is_sample:  # a stream's weights are shares of the rows, and its steps are always full
        places = max(len(split), batch_size) / sum(weight for _, weight in mix)
        mix = tuple((rows, places * weight / rows) for rows, weight in mix)
    groups = _by_image(split).tobytes() if recipe.data.shuffle == "by_image" else b""
    return Order(mix, batch_size, recipe.trainer.seed if recipe.data.shuffle else None, groups)


def _by_image(split: Split) -> NDArray[np.uint64]:
    """A number for each row, which rows share if their first prompts have the same images."""
    alone = np.arange(len(split), dtype=np.uint64)
    return np.where(split.column("images")[split.used] > 0, split.column("asked")[split.used], alone)


def _open_frozen(recipe: Recipe, key: str, base: ModelInfo, longest: int) -> ModelInfo:
    spec = recipe.frozen_models()[key]
    other = open_base(spec, scalar=isinstance(spec, Model), key=key)
    other = replace(other, sees_images=base.sees_images and not other.scalar)
    if other.sees_images and placeholder_id(other.config) != placeholder_id(base.config):
        raise InputError(f"{key}: {spec.name} does not take base_model's images.\n  Give a model of its family.")
    ours = base.tokenizer.get_vocab()
    theirs = other.tokenizer.get_vocab()
    if other.scalar:
        if not is_classifier(other.config):
            raise InputError(f"{key}: {spec.name} is not a reward model.\n  Give the model folder of a reward run.")
    elif odd := sorted(token for token in ours | theirs if ours.get(token) != theirs.get(token)):
        cause = f"{key}: {spec.name} has another vocabulary than the model that is trained, as at {listing(odd, 3)}."
        raise InputError(f"{cause}\n  Give a model with the same tokenizer.")
    elif recipe.trainer.task == Task.REWARDED and other.text_config.vocab_size < base.text_config.vocab_size:
        cause = f"{key}: {spec.name} has fewer embeddings than there are ids to sample."
        raise InputError(f"{cause}\n  Give a model that is padded to the same size.")
    if (context := context_length(other.text_config)) and longest > context:
        cause = f"{key}: a row can have {longest:,} tokens, which is more than its context."
        raise InputError(f"{cause}\n  Set preprocessing.global_max_sequence_length to {context}.")
    return other


def _expert(
    recipe: Recipe, base: ModelInfo, tools: Description | None, held_out: Split | None, observer: Observer
) -> Split | None:
    """Returns CHORD's rows. They may be data.train's, so exact copies of evaluation rows go even under `keep`."""
    if (data := recipe.expert_data()) is None:
        return None
    merger = with_tools(merger_for(recipe.preprocessing, base, Task.ANSWERS), tools)
    rows = build_splits(data, Tokeniser(merger, Task.ANSWERS, data.on_error == "skip", observer))[0]
    asked = np.empty(0, np.uint64) if held_out is None else held_out.column("prompt")[held_out.used]
    rows = rows.only("expert", ~(np.isin(rows.column("prompt"), asked) | np.isin(rows.column("opening"), asked)))
    if held_out is not None and recipe.data.on_overlap == "drop":
        rows = rows.only("expert", ~rows.overlap(held_out))
    if not rows:
        raise InputError("trainer.chord: every expert row's prompt is also evaluated.\n  Hold out other rows.")
    return rows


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
