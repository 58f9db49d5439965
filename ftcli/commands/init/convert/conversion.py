"""Reads another tool's config, has it converted, and writes the recipe with the account of its keys as comments."""

import os
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from ftcli.commands.init.convert import axolotl, llama_factory, llama_factory_v1, ludwig, trl
from ftcli.commands.init.convert.ledger import NULL, Conversion, Fate, read_config
from ftcli.commands.init.draft import Wishes, relative_place
from ftcli.commands.init.writing import SCHEMA_LINE, check_free, write_files
from ftcli.data.checks import checked_recipe
from ftcli.data.inputs import is_among, source_files
from ftcli.errors import InputError, first_line, listing
from ftcli.observer import Observer
from ftcli.recipe.data import Source
from ftcli.recipe.document import Problem, RecipeError
from ftcli.recipe.machine import nvidia_gpus
from ftcli.recipe.schema import Recipe

_OF_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "dataset", "cutoff_len", "infer_backend", "export_dir"}
_PLACES = ("path", "name", "base_model", "teacher", "reference", "chat_template", "function", "train", "eval")
# A mistake in one of these is for the user to mend. Any other key that ftcli refuses is left out, and listed.
_ESSENTIAL = re.compile(r"base_model(\.name)?$|adapter\.path|data\.|trainer\.(type|loss|rewards|teacher|reference)")


class _Dumper(yaml.SafeDumper):
    """Writes a template's line breaks as \\n, where they can be seen."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, '"' if "\n" in value else style)


def convert_config(
    config: Path,
    data: Source | None,
    wishes: Wishes,
    devices: int | None,
    path: Path | None,
    overwrite: bool,
    to: Observer,
) -> Path:
    """`data`, and the base model among the `wishes`, take the place of the config's."""
    check_free(path := path or Path(f"{config.stem}.ftcli.yaml"), overwrite)
    if is_among(path, [config, *source_files(filter(None, [data]))]):
        raise InputError(f"--output: {path} is the config or the data itself.\n  Choose another name.")
    c = Conversion(config, read_config(config), devices or ((gpus := nvidia_gpus()) and gpus.visible) or 1)
    try:
        tool = _convert(c, wishes, data)
    except (TypeError, AttributeError, KeyError, ValueError) as error:
        cause = f"{config}: a value is not of the kind that its key takes ({first_line(error)})."
        raise InputError(f"{cause}\n  Check that the tool itself accepts the config.") from error
    c.settle_the_rest()
    files = {path.with_suffix(suffix): text.encode() for suffix, text in c.files.items()}
    for file in (file for file in files if os.path.lexists(file) and file.read_bytes() != files[file]):
        raise InputError(f"{file} exists.\n  Move it away, or choose another name with --output.")
    write_files(files, path.parent)
    problems = _leave_out_what_is_refused(c, path)
    write_files({path: f"{SCHEMA_LINE}\n{_as_yaml(c, path)}\n{_account(c, tool)}".encode()}, path.parent)
    if lost := [key for key, (fate, _) in c.fates.items() if fate == Fate.UNSUPPORTED]:
        to.warn(f"Not supported, for the reasons at the end of {path}: {listing(lost, 12)}")
    for problem in problems:
        to.warn(f"{path} is not valid yet: {'.'.join(problem.key)}: {problem.message}. {problem.suggestion}")
    return path


def _convert(c: Conversion, wishes: Wishes, data: Source | None) -> str:
    """Returns the tool's name, which the config's keys give away."""
    keys = c.config.keys()
    if "input_features" in keys:
        tool = "Ludwig"
        ludwig.convert(c)
    elif "base_model" in keys and "data" not in keys:
        tool = "Axolotl"
        axolotl.convert(c)
    elif "model_name_or_path" in keys and keys & _OF_LLAMA_FACTORY:
        tool = "LLaMA-Factory"
        if data:  # so that its dataset_info.json is not needed
            c.settle(Fate.NOT_NEEDED, "the command line gives the data", "dataset", "dataset_dir")
            c.config["dataset"] = None
        llama_factory.convert(c)
    elif "model_name_or_path" in keys:
        tool = "TRL"
        trl.convert(c, wishes.trainer, data)
    elif {"model", "train_dataset"} <= keys:
        tool = "LLaMA-Factory v1"
        llama_factory_v1.convert(c)
    else:
        cause = f"--from: {c.path} is not a training config of Axolotl, LLaMA-Factory, TRL or Ludwig."
        raise InputError(f"{cause}\n  Give one that names a model, in base_model or model_name_or_path.")
    if wishes.trainer and tool != "TRL":
        raise InputError(f"--trainer: a config of {tool} names its own.\n  Leave the flag out.")
    if wishes.base_model:
        c.recipe["base_model.name"] = c.place(wishes.base_model)
        c.recipe.pop("base_model.revision", None)
    if data:
        _use_data(c, data)
    if "data.train" not in c.recipe:
        raise InputError(f"{c.path} names no data.\n  Give it too: ftcli init DATA --from {c.path}.")
    kind, engine = c.recipe.get("base_model.quantization"), c.recipe.get("engine.type", "ddp")
    if kind and engine != "ddp" and ((kind, engine) != ("nf4", "fsdp") or c.recipe.get("adapter.dora")):
        _leave_out(c, "engine", "only nf4 under plain LoRA is sharded, and only by fsdp, so each device holds it whole")
    return tool


def _use_data(c: Conversion, data: Source) -> None:
    """With the column keys of the config's first source."""
    first: dict[str, Any] = next(iter(c.recipe.get("data.train", [])), {})
    columns = {key: value for key, value in first.items() if key not in ("path", "config", "split", "revision")}
    c.recipe["data.train"] = [{"path": data.path} | columns | data.model_dump(mode="json", exclude_defaults=True)]


def _leave_out(c: Conversion, ours: str, reason: str) -> None:
    """Takes a key or a section out of the recipe, and counts what led to it as not supported."""
    gone = [key for key in c.recipe if f"{key}.".startswith(f"{ours}.")]
    c.recipe = {key: value for key, value in c.recipe.items() if key not in gone}
    origins = [key for key, (fate, detail) in c.fates.items() if fate == Fate.CONVERTED and detail in gone]
    c.fates |= dict.fromkeys(origins, (Fate.UNSUPPORTED, reason))
    c.notes += [f"{ours} is not as the tool's default: {reason}"] * (not origins)


def _leave_out_what_is_refused(c: Conversion, path: Path) -> list[Problem]:
    """Returns the mistakes that are left, such as a file that is not here."""
    while True:
        try:
            checked_recipe(path, (), machine=False, text=_as_yaml(c, path))
        except RecipeError as error:
            named = {".".join(problem.key): problem for problem in error.problems}
            if not (key := next((key for key in named if key in c.recipe and not _ESSENTIAL.match(key)), None)):
                return list(error.problems)
            _leave_out(c, key, f"{key} {named[key].message}")
        else:
            return []


def _as_yaml(c: Conversion, path: Path) -> str:
    sections: dict[str, Any] = {}
    for key in sorted(c.recipe, key=lambda key: list(Recipe.model_fields).index(key.partition(".")[0])):
        *above, name = key.split(".")
        section = sections
        for step in above:
            section = section.setdefault(step, {})
        section[name] = path.with_suffix(value).name if (value := c.recipe[key]) in list(c.files) else value
    return yaml.dump(_tidied(sections, "", path), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _tidied(value: Any, key: str, path: Path) -> Any:
    """Without empty keys, with short forms, and with paths that start from the recipe's folder."""
    if isinstance(value, list):
        items = [_tidied(item, key, path) for item in value]
        return items[0] if key in ("train", "eval") and len(items) == 1 else items
    if isinstance(value, dict) and key != "chat_template_args":
        value = {name: _tidied(inner, name, path) for name, inner in value.items() if inner is not None}
        is_short = key != "adapter" and list(value) in (["name"], ["path"], ["hold_out"])
        return next(iter(value.values())) if is_short else value
    if isinstance(value, str) and key in _PLACES and os.path.isabs(value):
        return relative_place(value, path)
    return None if value is NULL else value


def _account(c: Conversion, tool: str) -> str:
    """The comments that say what has become of each key."""
    lines = [f"Converted from {c.path.name}, with {tool}'s defaults where they differ.", *c.notes]
    for fate in Fate:
        by_detail = defaultdict[str, list[str]](list)
        for key in (key for key in c.leaf_keys() if c.fates[key][0] == fate):
            by_detail[c.fates[key][1]].append(key)
        lines += ["", f"{fate}:"] * bool(by_detail)
        arrow = " ->" if fate == Fate.CONVERTED else ":"
        lines += [f"  {', '.join(keys)}{arrow} {detail}" for detail, keys in by_detail.items()]
    wrapped = (part for line in lines for part in textwrap.wrap(line, 116, subsequent_indent="    ") or [""])
    return "".join(f"# {line}".rstrip() + "\n" for line in wrapped)
