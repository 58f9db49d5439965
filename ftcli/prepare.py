"""Recipe to tokens and a schedule: all that the dry run shows, and that training starts from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftcli.data import findings
from ftcli.data.chat_template import arguments
from ftcli.data.chat_turns import ChatRenderer
from ftcli.data.judging import JudgedMerger, ScoredMerger
from ftcli.data.merging import Merger
from ftcli.data.order import Order
from ftcli.data.rendering import PlainRenderer, Renderer, end_of_text
from ftcli.data.shapes import RAW_TEXT
from ftcli.data.splits import Split, build_splits
from ftcli.data.tokenising import Tokenised, Tokeniser
from ftcli.data.tokens import Tokens
from ftcli.errors import InputError, closest, listing
from ftcli.model.base import Base, open_base, with_adapter, with_padding, with_tokens
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.optim.schedules import LearningRate, in_steps
from ftcli.recipe.data import Preprocessing, Task
from ftcli.recipe.models import ContinuedLora
from ftcli.recipe.schema import Recipe
from ftcli.recipe.trainers import Kto, named_reference

WSD_DECAY = 0.2


@dataclass(frozen=True)
class Prepared:
    """Everything that can be known without the weights."""

    recipe: Recipe
    base: Base
    reference: Base | None  # if the recipe names one
    merger: Merger
    train: Split
    eval: Split | None
    order: Order
    rate: LearningRate

    @property
    def splits(self) -> list[Split]:
        return [self.train] if self.eval is None else [self.train, self.eval]

    @property
    def origins(self) -> dict[str, Tokenised]:
        return {share.origin.key: share.origin for split in self.splits for share in split.shares}

    @property
    def has_chats(self) -> bool:
        return any(origin.store.summary.shapes.keys() - {RAW_TEXT} for origin in self.origins.values())

    @property
    def stop_ids(self) -> list[int]:
        """The stop tokens that the data trains, the usual one first."""
        has_text = any(RAW_TEXT in origin.store.summary.shapes for origin in self.origins.values())
        for_chats = self.merger.renderer.stop_ids if self.has_chats else []
        return list(dict.fromkeys(for_chats + ([end_of_text(self.merger.tokens)] if has_text else [])))

    def warnings(self) -> Iterator[str]:
        yield from findings.warnings(self.train, self.eval, self.recipe.trainer.task)
        yield from self.base.warnings
        if isinstance(self.recipe.trainer, Kto):
            yield from _imbalance(self.recipe.trainer, self.train)
        if self.has_chats and (plain := self.merger.tokens.plain_markers(self.merger.renderer.sample)):
            fix = "list them in preprocessing.new_special_tokens"
            yield f"The chat template writes {listing(plain)}, which the tokenizer has no token for; {fix}"
        if self.rate.warmup > self.rate.total:
            yield f"optimizer.warmup is {self.rate.warmup} steps and the run only {self.rate.total}"


def prepare(recipe: Recipe, observer: Observer) -> Prepared:
    task, adapter = recipe.trainer.task, recipe.adapter.path if isinstance(recipe.adapter, ContinuedLora) else None
    base = open_base(recipe.base_model, scalar=task == Task.SCORED_PAIRS)
    base = with_tokens(with_adapter(base, adapter) if adapter else base, recipe.preprocessing.new_special_tokens)
    merger = _merger(recipe, base)
    if base.scalar:
        base = with_padding(base, merger.renderer.marker_ids)
        merger = _merger(recipe, base)
    train, held_out = build_splits(recipe.data, Tokeniser(merger, task, recipe.data.on_error == "skip", observer))
    trainer, optimizer = recipe.trainer, recipe.optimizer
    mix = tuple((len(part), part.shares[0].origin.source.weight) for part in train.by_source())
    order = Order(mix, trainer.batch_size, trainer.seed if recipe.data.shuffle else None)
    total = trainer.max_steps or order.steps(trainer.epochs)
    warmup, decay = in_steps(optimizer.warmup, total), in_steps(optimizer.decay or WSD_DECAY, total)
    rate = LearningRate(recipe.learning_rate, optimizer.schedule, total, warmup, decay)
    prepared = Prepared(recipe, base, _reference(recipe, base, train, held_out), merger, train, held_out, order, rate)
    for name in () if prepared.has_chats else recipe.preprocessing.only_for_chats():
        raise InputError(f"preprocessing.{name} has no effect on raw text.\n  Remove it.")
    return prepared


def token_budget(recipe: Recipe, on_gpu: bool) -> int:
    budget = recipe.trainer.micro_batch_tokens
    return (4096 if on_gpu else 2048) if budget == "auto" else budget


def _reference(recipe: Recipe, base: Base, *splits: Split | None) -> Base | None:
    if (spec := named_reference(recipe.trainer)) is None:
        return None
    reference = open_base(spec, key="trainer.reference")
    if reference.tokenizer.get_vocab() != base.tokenizer.get_vocab():
        cause = f"trainer.reference: {spec.name} has another vocabulary than the model that is trained."
        raise InputError(f"{cause}\n  Give a model with the same tokenizer.")
    longest = max(int(split.column("longest").max()) for split in splits if split is not None)
    if (context := context_length(reference.text_config)) and longest > context:
        cause = f"trainer.reference: the data has {longest:,} tokens in a row, which is more than its context."
        raise InputError(f"{cause}\n  Set preprocessing.global_max_sequence_length to {context}.")
    return reference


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


def _merger(recipe: Recipe, base: Base) -> Merger:
    options = recipe.preprocessing
    templates = _templates(options, base)
    _require_read(options.chat_template_args, "".join(templates))
    # A new token that the template does not write can only be meant for the data to spell out.
    tokens = Tokens(base.tokenizer, [new for new in options.new_special_tokens if new not in "".join(templates)])
    renderer: Renderer = PlainRenderer(tokens)
    if templates:
        renderer = ChatRenderer(tokens, templates[0], base.stop_ids, options.chat_template_args, templates[-1])
    tokens.speed_up(renderer.marker_ids, renderer.sample)
    kind = {Task.ANSWERS: Merger, Task.SCORED_PAIRS: ScoredMerger}.get(recipe.trainer.task, JudgedMerger)
    return kind(tokens, renderer, options, _length_cap(recipe, base), getattr(base.text_config, "vocab_size", None))


def _templates(options: Preprocessing, base: Base) -> list[str]:
    """None; or the chat template, and then that for rows with tools if the tokenizer has two."""
    choice, tokenizer = options.chat_template, base.tokenizer
    if not isinstance(choice, Path):
        chosen = choice == "auto" and tokenizer.chat_template
        return [tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[])] if chosen else []
    try:
        template = choice.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{choice} cannot be read as UTF-8 text.\n  Check the file.") from error
    bos = "".join(tokenizer.convert_ids_to_tokens(list(Tokens(tokenizer).leading_ids)))
    if bos and "bos_token" not in template and bos not in template:
        template = "{{ bos_token }}" + template  # in the template, so that inference gets it too
    return [template]


def _require_read(args: dict[str, Any], template: str) -> None:
    names = arguments(template)
    for name in args.keys() - names:
        fix = f"Did you mean {near}?" if (near := closest(name, names, cutoff=0.8)) else "Remove it."
        cause = f"the chat template takes no {name}" if template else "there is no chat template"
        raise InputError(f"preprocessing.chat_template_args: {cause}.\n  {fix}")


def _length_cap(recipe: Recipe, base: Base) -> int | None:
    cap, context = recipe.preprocessing.global_max_sequence_length, context_length(base.text_config)
    if cap and context and cap > context:
        cause = f"preprocessing.global_max_sequence_length: {cap:,} is more than the model's context."
        raise InputError(f"{cause}\n  Write {context} or less.")
    return cap or context
