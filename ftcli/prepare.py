"""Recipe to tokens and a schedule: all that the dry run shows, and that training starts from."""

from dataclasses import dataclass
from pathlib import Path

from ftcli.data.merging import Merger
from ftcli.data.order import Order
from ftcli.data.rendering import ChatRenderer, PlainRenderer, Renderer
from ftcli.data.splits import Split, build_splits
from ftcli.data.tokens import Tokens
from ftcli.errors import InputError
from ftcli.model.base import Base, open_base
from ftcli.model.positions import context_length
from ftcli.optim.schedules import LearningRate, in_steps
from ftcli.recipe.schema import Recipe

WSD_DECAY = 0.2


@dataclass(frozen=True)
class Prepared:
    """Everything that can be known without the weights."""

    base: Base
    merger: Merger
    train: Split
    eval: Split | None
    order: Order
    rate: LearningRate

    @property
    def splits(self) -> list[Split]:
        return [split for split in (self.train, self.eval) if split]

    def warnings(self) -> list[str]:
        found = [warning for split in self.splits for warning in split.warnings()]
        if self.rate.warmup > self.rate.total:
            found.append(f"optimizer.warmup is {self.rate.warmup} steps and the run only {self.rate.total}")
        return found


def prepare(recipe: Recipe) -> Prepared:
    base = open_base(recipe.base_model)
    tokens = Tokens(base.tokenizer)
    merger = Merger(tokens, _renderer(recipe, base, tokens), recipe.preprocessing, _length_cap(recipe, base))
    train, held_out = build_splits(recipe.data, merger)
    trainer, optimizer = recipe.trainer, recipe.optimizer
    order = Order(len(train.examples), trainer.batch_size, trainer.seed if recipe.data.shuffle else None)
    total = trainer.max_steps or order.steps(trainer.epochs)
    warmup, decay = in_steps(optimizer.warmup, total), in_steps(optimizer.decay or WSD_DECAY, total)
    rate = LearningRate(recipe.learning_rate, optimizer.schedule, total, warmup, decay)
    prepared = Prepared(base, merger, train, held_out, order, rate)
    _require_known_tokens(prepared)
    return prepared


def _renderer(recipe: Recipe, base: Base, tokens: Tokens) -> Renderer:
    choice, tokenizer = recipe.preprocessing.chat_template, base.tokenizer
    if isinstance(choice, Path):
        try:
            template = choice.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"{choice} cannot be read as UTF-8 text.\n  Check the file.") from error
        bos = "".join(map(tokens.spelling, tokens.leading_ids()))
        if bos and "bos_token" not in template and bos not in template:
            template = "{{ bos_token }}" + template  # in the template, so that inference gets it too
        return ChatRenderer(tokens, template, base.stop_ids)
    if choice == "auto" and tokenizer.chat_template:
        return ChatRenderer(tokens, tokenizer.get_chat_template(), base.stop_ids)
    return PlainRenderer(tokens)


def _length_cap(recipe: Recipe, base: Base) -> int | None:
    cap, context = recipe.preprocessing.global_max_sequence_length, context_length(base.text_config)
    if cap and context and cap > context:
        cause = f"preprocessing.global_max_sequence_length: {cap:,} is more than the model's context."
        raise InputError(f"{cause}\n  Write {context} or less.")
    return cap or context


def _require_known_tokens(prepared: Prepared) -> None:
    size = getattr(prepared.base.text_config, "vocab_size", None)
    for example in (example for split in prepared.splits for example in split.examples):
        if size and (top := max(int(sequence.ids.max()) for sequence in example.sequences)) >= size:
            cause = f"{example.source}: the model has no embedding for {prepared.merger.tokens.spelling(top)}."
            raise InputError(f"{cause}\n  Use the tokenizer and template that belong to the model.")
