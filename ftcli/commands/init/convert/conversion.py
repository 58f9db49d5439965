"""Converts another tool's config to a recipe, and writes it with comments that say what became of each key."""

import os
import re
import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from ftcli.commands.init.convert import (
    axolotl,
    llama_factory,
    llama_factory_v1,
    ludwig,
    swift,
    swift_arguments,
    tokenised,
    trl,
    unsloth,
)
from ftcli.commands.init.convert.ledger import NULL, OPTIMISATION, Conversion, Fate, leaves, read_config
from ftcli.commands.init.draft import InitFlags, relative_place
from ftcli.commands.init.models import require_trainable
from ftcli.commands.init.writing import check_free, write_recipe
from ftcli.data.checks import checked_recipe
from ftcli.data.inputs import is_among, source_files
from ftcli.errors import InputError, first_line, listing
from ftcli.observer import Observer
from ftcli.recipe.data import Source
from ftcli.recipe.document import Problem, RecipeError
from ftcli.recipe.machine import nvidia_gpus
from ftcli.recipe.schema import Recipe

_OF_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "dataset", "cutoff_len", "infer_backend", "export_dir"}
_OF_SWIFT = {"dataset", "cached_dataset", "tuner_type", "train_type", "rlhf_type", "swift_version"}
_SHELL_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch")
_PYTHON_SCRIPTS = (".py", ".ipynb")
_PLACES = ("path", "name", "base_model", "teacher", "reference", "chat_template", "function", "train", "eval")
_MODELS = ("base_model.name", "trainer.teacher", "trainer.reference")
# These name files and columns, which may not be here yet. A mistake in them is for the user to mend in the recipe.
_TO_MEND = re.compile(
    r"base_model(\.name)?$|adapter\.path|data|preprocessing\.chat_template$|trainer\.(rewards|reference|teacher$|chord\.expert)"
)


class _Dumper(yaml.SafeDumper):
    """This YAML dumper writes a template's line breaks as \\n, where they can be seen."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        if "\n" in value:
            style = '"'
        return super().represent_scalar(tag, value, style)


def convert_config(
    config: Path,
    data: Source | None,
    flags: InitFlags,
    devices: int | None,
    path: Path | None,
    overwrite: bool,
    observer: Observer,
) -> Path:
    """Writes the recipe for another tool's config, and returns its path.

    `data`, and the base model among the `flags`, take the place of the config's.
    """
    path = path or Path(f"{config.stem}.ftcli.yaml")
    check_free(path, overwrite)
    if is_among(path, [config, *source_files(filter(None, [data]))]):
        raise InputError(f"--output: {path} is the config or the data itself.\n  Choose another name.")
    c = Conversion(config, {}, devices or _device_count(), data)
    try:
        tool = _convert(c, flags, devices)
    except (TypeError, AttributeError, KeyError, ValueError, ArithmeticError) as error:
        cause = f"{config}: a value is not of the kind that its key takes ({first_line(error)})."
        raise InputError(f"{cause}\n  Check that the tool itself accepts the config.") from error
    c.close()
    for key in filter(c.recipe.get, _MODELS):
        require_trainable(f"{config}: {key}", c.recipe[key], c.recipe.get(key.replace("name", "revision")))
    files = {path.with_suffix(suffix): text.encode() for suffix, text in c.files.items()}
    for file, contents in files.items():
        if os.path.lexists(file) and file.read_bytes() != contents:
            raise InputError(f"{file} exists.\n  Move it away, or choose another name with --output.")
    problems = _check(c, path, observer)
    write_recipe(path, f"{_as_yaml(c, path, path)}\n{_account(c, tool)}", files)
    for reason, keys in _by_detail(c, Fate.UNSUPPORTED).items():
        observer.warn(f"{', '.join(keys)}: {reason}")
    for warning in c.warnings:
        observer.warn(warning)
    for problem in problems:
        observer.warn(f"{path} is not valid yet: {'.'.join(problem.key)}: {problem.message}. {problem.suggestion}")
    return path


def _device_count() -> int:
    """Returns the number of visible GPUs, or 1 if there are none."""
    gpus = nvidia_gpus()
    return (gpus and gpus.visible) or 1


def _convert(c: Conversion, flags: InitFlags, devices: int | None) -> str:
    """Reads the config, runs the converter of the tool that its suffix or keys point to, and returns the tool's name.

    `devices` is what the command line gives.
    """
    suffix = c.path.suffix.lower()
    if suffix in _SHELL_SCRIPTS:
        c.config = swift_arguments.of_script(c)
    elif suffix not in _PYTHON_SCRIPTS:
        c.config = read_config(c.path)
    keys = set(c.config)
    if suffix in _PYTHON_SCRIPTS:
        tool = "Unsloth"
        unsloth.convert(c, flags, devices)
    elif suffix in _SHELL_SCRIPTS or ("model" in keys and keys & _OF_SWIFT):
        tool = "ms-swift"
        swift.convert(c, flags.base_model, devices)
    elif "input_features" in keys:
        tool = "Ludwig"
        ludwig.convert(c)
    elif "base_model" in keys and "data" not in keys:
        tool = "Axolotl"
        axolotl.convert(c)
    elif "model_name_or_path" in keys and keys & _OF_LLAMA_FACTORY:
        tool = "LLaMA-Factory"
        llama_factory.convert(c)
    elif "model_name_or_path" in keys:
        tool = "TRL"
        trl.convert(c, flags.trainer)
    elif {"model", "train_dataset"} <= keys:
        tool = "LLaMA-Factory v1"
        llama_factory_v1.convert(c)
    else:
        cause = f"--from: {c.path} is not a training config of Axolotl, LLaMA-Factory, TRL, ms-swift or Ludwig."
        fix = "Give one that names a model and its data, a .sh script for ms-swift, or Unsloth's .py or .ipynb."
        raise InputError(f"{cause}\n  {fix}")
    if flags.trainer and tool not in ("TRL", "Unsloth"):
        raise InputError(f"--trainer: a config of {tool} already names its trainer.\n  Leave the flag out.")
    if flags.base_model:
        c.recipe["base_model.name"] = c.place(flags.base_model)
        c.recipe.pop("base_model.revision", None)
    if "data.train" not in c.recipe:
        raise InputError(f"{c.path} names no data.\n  Give it too: ftcli init DATA --from {c.path}.")
    return tool


def _leave_out(c: Conversion, recipe_key: str, reason: str, fate: Fate = Fate.UNSUPPORTED) -> None:
    """Takes a key or a section out of the recipe, and gives the keys that led to it another fate."""
    origins = _origins(c, recipe_key)
    c.recipe = {key: value for key, value in c.recipe.items() if not _is_within(key, recipe_key)}
    c.fates |= dict.fromkeys(origins, (fate, reason))
    if fate == Fate.UNSUPPORTED and not origins:
        c.warn(recipe_key, f"is not the tool's default: {reason}")


def _origins(c: Conversion, recipe_key: str) -> list[str]:
    """Lists the config's keys that were converted to a key or a section of the recipe."""
    return [key for key, (fate, target) in c.fates.items() if fate == Fate.CONVERTED and _is_within(target, recipe_key)]


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _check(c: Conversion, path: Path, observer: Observer) -> list[Problem]:
    """Validates the recipe, and settles the keys that need its tokenizer. Returns the mistakes left to mend."""
    with tempfile.TemporaryDirectory() as folder:  # a refusal leaves no file behind
        draft = Path(folder, path.name)
        for suffix, text in c.files.items():
            draft.with_suffix(suffix).write_text(text, encoding="utf-8")
        if c.streaming_key and not _try_streaming(c, path, draft):
            c.warn(c.streaming_key, "with these settings, ftcli reads all the rows before training")
        recipe, problems = _validate(c, path, draft)
        tokenised.check_special_tokens(c, recipe)
        tokenised.convert_packing(c, recipe, observer)
    return problems


def _load(c: Conversion, path: Path, draft: Path) -> tuple[Recipe | None, dict[str, Problem]]:
    """Returns the checked recipe, or None and its mistakes by key."""
    try:
        return checked_recipe(path, (), machine=False, text=_as_yaml(c, path, draft)), {}
    except RecipeError as error:
        return None, {".".join(problem.key): problem for problem in error.problems}


def _try_streaming(c: Conversion, path: Path, draft: Path) -> bool:
    """Streams sft's one whole source, unless that adds a mistake to the recipe. Returns whether it streams."""
    source, *others = c.recipe["data.train"]
    if others or c.recipe["trainer.type"] != "sft" or "[" in str(source.get("split")):
        return False
    _, problems_before = _load(c, path, draft)
    source["streaming"] = True
    _, problems = _load(c, path, draft)
    if problems.keys() - problems_before.keys():
        del source["streaming"]
    return "streaming" in source


def _validate(c: Conversion, path: Path, draft: Path) -> tuple[Recipe | None, list[Problem]]:
    """Returns the checked recipe, or None and the mistakes that are for the user to mend.

    A key that ftcli rejects is left out if the same is trained without it. Otherwise the config is refused.
    """
    while True:
        recipe, problems = _load(c, path, draft)
        rejected = [key for key in problems if not _TO_MEND.match(key)]
        if not rejected:
            return recipe, list(problems.values())
        key = rejected[0]
        reason = f"{key} {problems[key].message}"
        if "engine.type" in problems:  # it cannot shard the quantised weights
            _leave_out(c, "engine", f"{problems['engine.type'].message}, so each device holds the whole model")
        elif key in c.recipe and OPTIMISATION.match(key):
            _leave_out(c, key, reason)
        elif key in c.recipe and problems[key].message.startswith("has no effect on"):
            _leave_out(c, key, reason, Fate.NOT_NEEDED)
        else:
            cause = f"{c.path}: {listing(_origins(c, key)) or key}: in ftcli, {reason}."
            raise InputError(f"{cause}\n  Change that in the config, or remove it.")


def _as_yaml(c: Conversion, path: Path, beside: Path) -> str:
    """Returns the recipe's text for `path`. The files that go with it are named after `beside`."""
    sections: dict[str, Any] = {}
    for key in sorted(c.recipe, key=lambda key: list(Recipe.model_fields).index(key.partition(".")[0])):
        *above, name = key.split(".")
        section = sections
        for step in above:
            section = section.setdefault(step, {})
        value = c.recipe[key]
        if isinstance(value, str) and value in c.files:  # the suffix of a file that goes beside the recipe
            value = os.path.abspath(beside.with_suffix(value))
        section[name] = value
    return yaml.dump(_tidied(sections, "", path), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _tidied(value: Any, key: str, path: Path) -> Any:
    """Returns a recipe's value without empty keys, in short forms, and with paths from the recipe's folder."""
    if isinstance(value, list):
        items = [_tidied(item, key, path) for item in value]
        if key in ("train", "eval") and len(items) == 1:
            return items[0]
        return items
    if isinstance(value, dict) and key not in ("chat_template_args", "where", "map"):
        value = {name: _tidied(inner, name, path) for name, inner in value.items() if inner is not None}
        if key != "adapter" and list(value) in (["name"], ["path"], ["hold_out"]):  # the value can stand alone
            return next(iter(value.values()))
        return value
    if isinstance(value, str) and key in _PLACES and os.path.isabs(value):
        return relative_place(value, path)
    return None if value is NULL else value


def _by_detail(c: Conversion, fate: Fate) -> dict[str, list[str]]:
    """Groups the keys that have this fate by their reason, or by the recipe's key."""
    by_detail = defaultdict[str, list[str]](list)
    for key, _ in leaves(c.config):
        its_fate, detail = c.fates[key]
        if its_fate == fate:
            by_detail[detail].append(key)
    return by_detail


def _account(c: Conversion, tool: str) -> str:
    """Returns the YAML comments that say what has become of each of the config's keys."""
    lines = [f"Converted from {c.path.name}, with {tool}'s defaults where they differ.", *c.arithmetic, *c.warnings]
    for fate in Fate:
        by_detail = _by_detail(c, fate)
        if by_detail:
            lines += ["", f"{fate}:"]
        arrow = " ->" if fate == Fate.CONVERTED else ":"
        lines += [f"  {', '.join(keys)}{arrow} {detail}" for detail, keys in by_detail.items()]
    wrapped = (part for line in lines for part in textwrap.wrap(line, 116, subsequent_indent="    ") or [""])
    return "".join(f"# {line}".rstrip() + "\n" for line in wrapped)
