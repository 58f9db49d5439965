"""Keys that are each valid but together would be ignored, or would train the wrong thing."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ftcli.recipe import template
from ftcli.recipe.schema import DeepSpeed, Offload, Precision, Recipe, Schedule


@dataclass(frozen=True)
class Conflict:
    key: str
    cause: str
    fix: str
    depends_on: tuple[str, ...] = ()  # not reported while one of these keys has a mistake of its own


def conflicts(recipe: Recipe) -> Iterator[Conflict]:
    yield from _model(recipe)
    yield from _templates(recipe)
    yield from _evaluation(recipe)
    yield from _engine(recipe)
    if recipe.optimizer.decay is not None and recipe.optimizer.schedule != Schedule.WSD:
        fix = "Remove it, or set optimizer.schedule to wsd."
        yield Conflict("optimizer.decay", "has no effect with this schedule", fix, ("optimizer.schedule",))
    chat_template = recipe.preprocessing.chat_template
    if isinstance(chat_template, Path) and not chat_template.is_file():
        yield Conflict("preprocessing.chat_template", f"{chat_template} does not exist", "Correct the path.")
    if chat_template == "none" and recipe.data.system:
        yield Conflict("data.system", "has no place without a chat template", "Put the text in data.prompt.")


def _evaluation(recipe: Recipe) -> Iterator[Conflict]:
    trainer = recipe.trainer
    if trainer.eval_every and recipe.data.eval is None:
        fix = "Add data.eval, such as 0.05, or remove this key."
        yield Conflict("trainer.eval_every", "has nothing to evaluate on", fix, ("data.eval",))
    if trainer.keep_best and not trainer.eval_every:
        fix = "Set trainer.eval_every, and data.eval."
        yield Conflict("trainer.keep_best", "has no evaluations to choose from", fix, ("trainer.eval_every",))
    if trainer.early_stopping and not trainer.keep_best:
        fix = "Set trainer.keep_best, such as loss."
        yield Conflict("trainer.early_stopping", "has no metric to watch", fix, ("trainer.keep_best",))


def _engine(recipe: Recipe) -> Iterator[Conflict]:
    engine = recipe.engine
    if not isinstance(engine, DeepSpeed):
        return
    if engine.offload == Offload.ALL and engine.zero_stage < 3:
        yield Conflict("engine.offload", "can offload weights only at zero_stage 3", "Write optimizer, or use stage 3.")
    if recipe.trainer.precision == Precision.FP16:
        yield Conflict(
            "trainer.precision", "fp16 does not work with deepspeed", "Use bf16 or fp32, or the fsdp engine."
        )


def _model(recipe: Recipe) -> Iterator[Conflict]:
    folder = Path(recipe.base_model.name)
    if not os.path.isabs(folder):
        return
    if (folder / "adapter_config.json").is_file():
        yield Conflict("base_model", f"{folder} holds an adapter", "Name a whole model, or merge the adapter first.")
    elif not (folder / "config.json").is_file():
        cause = f"{folder} " + ("has no config.json" if folder.exists() else "does not exist")
        inner = folder / "model"
        fix = f"Did you mean {inner}?" if inner.is_dir() else "Give a model folder, or a Hub id such as owner/name."
        yield Conflict("base_model", cause, fix)
    if recipe.base_model.revision:
        yield Conflict("base_model.revision", "has no effect on a local folder", "Remove it.")


def _templates(recipe: Recipe) -> Iterator[Conflict]:
    data = recipe.data
    if data.messages and (data.prompt or data.completion):
        yield Conflict("data.messages", "cannot be used with data.prompt or data.completion", "Keep one way.")
    for key, text in (("system", data.system), ("prompt", data.prompt), ("completion", data.completion)):
        if text is None:
            continue
        constant_is_fine = key == "system" or (key == "prompt" and template.columns(data.system or ""))
        if jinja := re.search(r"\{\{\s*([\w.]+)\s*\}\}", text):
            yield Conflict(f"data.{key}", f"{jinja[0]} is not a column", f"Write {{{jinja[1]}}}, with single braces.")
        elif not template.columns(text) and not constant_is_fine:
            name = re.sub(r"[^\w.]+", "_", text).strip("_") if re.fullmatch(r"[\w.]+|\{.{1,40}\}", text) else "column"
            cause = "names no column, so every row would get the same text"
            yield Conflict(f"data.{key}", cause, f'Put the column in braces: "{{{name}}}".')
