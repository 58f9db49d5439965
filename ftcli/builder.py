"""Recipe to objects. This is the only module that knows every part."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ftcli.data.merging import Merger
from ftcli.data.order import Order
from ftcli.data.packing import Packer
from ftcli.data.rendering import ChatRenderer, PlainRenderer, Renderer
from ftcli.data.splits import Split, build_splits
from ftcli.data.tokens import Tokens
from ftcli.engines.ddp import Ddp
from ftcli.errors import InputError
from ftcli.model.adapter import add_lora, untrained_rows
from ftcli.model.base import Base, open_base
from ftcli.model.device import DTYPES, choose_device, choose_precision
from ftcli.model.export import Exporter
from ftcli.model.loading import checkpoint_activations, load_model, train_text_weights
from ftcli.model.positions import context_length, rope_group
from ftcli.model.scorer import Scorer
from ftcli.model.selfcheck import PROBE_TEXT, self_check
from ftcli.model.summary import what_trains
from ftcli.optim.optimizers import build_optimizer
from ftcli.optim.schedules import LearningRate, in_steps
from ftcli.recipe.schema import Precision, Recipe, Schedule
from ftcli.run.folder import RunFolder
from ftcli.run.loop import Observer, Run
from ftcli.run.provenance import fingerprints, versions
from ftcli.run.step import LossScale, Stepper
from ftcli.trainers.sft import SftTrainer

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


def build_run(recipe: Recipe, prepared: Prepared, folder: RunFolder, observer: Observer) -> Run:
    device = choose_device()
    recipe = _resolved(recipe, prepared, choose_precision(recipe.trainer.precision, device))
    base, options, renderer = prepared.base, recipe.trainer, prepared.merger.renderer
    dtype = DTYPES[options.precision]
    model, adapter = _model(recipe, prepared, observer)
    engine = Ddp(Scorer(model, device, dtype), partial(build_optimizer, recipe.optimizer))
    verdict = self_check(engine.scorer, engine.score, prepared.merger.tokens.encode(PROBE_TEXT))
    (observer.warn if verdict.reasons else observer.note)(f"Running on {device} in {options.precision}: {verdict}")

    budget = options.micro_batch_tokens
    if budget == "auto":
        budget = 4096 if device.type == "cuda" else 2048
    packer = Packer(verdict.path.layout, budget, partial(rope_group, base.text_config))
    scale = LossScale(enabled=dtype == torch.float16)
    facts = {
        "engine": "ddp",
        "world_size": 1,
        "device": device.type,
        "layout": verdict.path.layout,
        "head": "chunked" if verdict.path.chunked_head else "stock",
        "steps": prepared.rate.total,
        "versions": versions(),
        "fingerprints": fingerprints(recipe),
    }
    return Run(
        recipe,
        facts,
        SftTrainer(prepared.train.examples, prepared.eval.examples if prepared.eval else [], prepared.order),
        Stepper(engine, packer, recipe.optimizer.max_grad_norm, options.seed, scale),
        prepared.rate,
        Exporter(base, model, adapter, DTYPES[options.save_dtype], renderer.template, renderer.stop_id),
        folder,
        observer,
    )


def _resolved(recipe: Recipe, prepared: Prepared, precision: Precision) -> Recipe:
    """The recipe with every default that affects the result written out."""
    save_dtype = recipe.trainer.save_dtype
    if save_dtype == Precision.AUTO:
        stored = next((name for name, dtype in DTYPES.items() if dtype == prepared.base.config.dtype), Precision.FP32)
        save_dtype = Precision.FP32 if recipe.adapter or precision == Precision.FP32 else stored
    decay = (recipe.optimizer.decay or WSD_DECAY) if recipe.optimizer.schedule == Schedule.WSD else None
    changes = {
        "base_model": prepared.base.spec,
        "trainer": recipe.trainer.model_copy(update={"precision": precision, "save_dtype": save_dtype}),
        "optimizer": recipe.optimizer.model_copy(update={"learning_rate": recipe.learning_rate, "decay": decay}),
    }
    return recipe.model_copy(update=changes)


def _model(recipe: Recipe, prepared: Prepared, observer: Observer) -> tuple[Any, Any | None]:
    """Weights that train are fp32. A frozen base is stored in the type that it computes in."""
    base, renderer = prepared.base, prepared.merger.renderer
    model = load_model(base, DTYPES[recipe.trainer.precision] if recipe.adapter else torch.float32)
    adapter, rows = None, []
    if recipe.adapter:
        rows = untrained_rows(model, base, renderer.stop_id, renderer.marker_ids)
        torch.manual_seed(recipe.trainer.seed)
        adapter = add_lora(model, base, recipe.adapter, rows)
    else:
        train_text_weights(model)
    if recipe.trainer.activation_checkpointing:
        checkpoint_activations(model)
    for line in what_trains(model, [prepared.merger.tokens.spelling(row) for row in rows]):
        observer.note(line)
    return model, adapter
