"""Finds the tasks that some names mean, among local task files and the harness's own. It runs no code of a task.

Indexing the harness's thousands of tasks takes seconds, so that is done only if a name needs it.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from ftcli.errors import InputError, did_you_mean, first_line
from ftcli.observer import Observer

Config = dict[str, Any]  # of a task or a group, as its file has it
_SUFFIXES = (".yaml", ".yml")


class Catalogue:
    """Holds the tasks, groups and tags that a command may use, by name."""

    def __init__(self, observer: Observer) -> None:
        self.manager = TaskManager(include_defaults=False)
        self._entries: dict[str, Any] = self.manager.task_index
        self._observer = observer
        self._has_built_in = False
        self.local: set[str] = set()  # the names that are from the user's files

    def find(self, given: Sequence[str]) -> list[str]:
        """Returns the name of each task, group or tag that is meant, once. Raises unless all of them can be run."""
        names = [name.strip() for listed in given for name in listed.split(",") if name.strip()]
        if not names:
            raise InputError("--benchmark: there is no name.\n  Give one, such as hellaswag, or a task's YAML file.")
        found: list[str] = []
        for name in names:
            found += self._add_local(Path(name).expanduser()) if _is_local(name) else [name]
        for name in found:
            for config in self._configs(name):
                require_runnable(name, bool(config.get("unsafe_code")), _has_media(config))
        return list(dict.fromkeys(found))

    def _add_local(self, path: Path) -> list[str]:
        """Adds a file's or a folder's tasks and groups. Returns the names of those that are in none of its groups."""
        if not path.exists():
            fix = did_you_mean(str(path), map(str, path.parent.glob("*"))) or "Correct the path."
            raise InputError(f"--benchmark: {path} does not exist.\n  {fix}")
        configs = {file: _read(file) for file in (_task_files(path, "**/*") if path.is_dir() else [path])}
        names = [self._add(file, config) for file, config in configs.items() if _name_of(config)]
        if not names:
            fix = "Give a task file of lm-evaluation-harness, which has a `task` or a `group` key."
            raise InputError(f"--benchmark: {path} has no task.\n  {fix}")
        if path.is_file() and _is_group(configs[path]):
            self._add_members(configs[path], path.parent)
        members = {member for name in names for member in self._members(name)}
        return [name for name in names if name not in members] or names

    def _add_members(self, group: Config, folder: Path) -> None:
        """Adds the members of a group that are in files beside it, and their members."""
        wanted = set(_listed_in(group))
        for file in _task_files(folder, "*"):
            try:
                config = _read(file)
            except InputError:  # it may have nothing to do with the group. If it has, a member will be missing
                continue
            is_wanted = _name_of(config) in wanted or wanted.intersection(_as_list(config.get("tag")))
            if is_wanted and _name_of(config) and _name_of(config) not in self._entries:
                self._add(file, config)
                self._add_members(config, folder)

    def _add(self, file: Path, config: Config) -> str:
        name = _name_of(config)
        file = file.resolve()
        self.local.add(name)
        if name not in self._entries:
            TaskIndex.process_cfg(config, file, self._entries)
        elif self._entries[name].yaml_path != file:
            other = self._entries[name].yaml_path or "a tag"
            raise InputError(f"--benchmark: {file} and {other} are both named {name}.\n  Rename one of them.")
        return name

    def _members(self, name: str) -> list[str]:
        """Returns the names that a group lists, with the tasks of each that is a known tag."""
        listed = list(_listed_in(self._entries[name].cfg))
        tags = [entry for entry in map(self._entries.get, listed) if entry and entry.kind == Kind.TAG]
        return listed + [task for tag in tags for task in tag.tags]

    def _configs(self, name: str, groups: tuple[str, ...] = ()) -> Iterator[Config]:
        """Yields the config of a task, or those of a group or tag and of all that is in it. It is within `groups`."""
        if name in groups:
            raise InputError(f"--benchmark: the group {name} is among its own members.\n  Take it out.")
        entry = self._entry(name, groups)
        if entry.kind == Kind.TAG:
            members = sorted(entry.tags - {name})
        else:
            yield from _with_inline(entry.cfg)
            members = list(_listed_in(entry.cfg))
        for member in members:
            yield from self._configs(member, (*groups, name))

    def _entry(self, name: str, groups: tuple[str, ...]) -> Any:
        if name not in self._entries and not self._has_built_in:
            self._observer.note("Reading the harness's list of tasks")
            self._entries.update(TaskManager().task_index | self._entries)
            self._has_built_in = True
        if name in self._entries:
            return self._entries[name]
        fix = did_you_mean(name, self._entries) or "Run `lm-eval ls tasks` for the names, or give a task's YAML file."
        where = f", which the group {groups[-1]} lists" if groups else ""
        raise InputError(f"--benchmark: there is no task named {name}{where}.\n  {fix}")


def require_runnable(name: str, runs_code: bool, has_media: bool) -> None:
    """Raises for a benchmark that would run what the model writes, or that needs more than text."""
    if runs_code:
        cause = f"--benchmark: {name} runs the code that the model writes, and ftcli has no sandbox for that."
        raise InputError(f"{cause}\n  Export the model, and run lm-eval on it in a container.")
    if has_media:
        cause = f"--benchmark: {name} has images or audio, and benchmarks are run on text alone."
        raise InputError(f"{cause}\n  Export the model, and run lm-eval on it.")


def _has_media(config: Config) -> bool:
    return bool(config.get("doc_to_image") or config.get("doc_to_audio"))


def _is_local(name: str) -> bool:
    """Returns whether a name is a path. A bare name is one only if it is a folder with YAML files, and not of data."""
    return name != Path(name).name or name.endswith(_SUFFIXES) or bool(_task_files(Path(name), "**/*"))


def _task_files(folder: Path, pattern: str) -> list[Path]:
    """Returns the YAML files in a folder, without any that are hidden."""
    files = (file for suffix in _SUFFIXES for file in folder.glob(pattern + suffix))
    return sorted(file for file in files if not any(part[0] == "." for part in file.relative_to(folder).parts))


def _read(file: Path) -> Config:
    """Reads a task's file with those that it includes. The harness's own index would skip a broken file in silence."""
    try:
        return dict(load_yaml(file, resolve_func=False))
    except (OSError, ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}:{mark.line + 1}" if mark else file
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"--benchmark: {place} cannot be read: {cause}.\n  Correct the file.") from error


def _is_group(config: Config) -> bool:
    return "group" in config and "class" not in config  # a task that is a class may name the group that it is in


def _name_of(config: Config) -> str:
    """Returns the name of a group or a task. It is empty for a file that only others include."""
    name = config.get("group" if _is_group(config) else "task")
    return name if isinstance(name, str) else ""


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _with_inline(config: Config) -> Iterator[Config]:
    """Yields a config, and those of the members that a group writes out within it."""
    yield config
    if _is_group(config):
        for member in _as_list(config.get("task")):
            if isinstance(member, dict):
                yield from _with_inline(member)


def _listed_in(config: Config) -> Iterator[str]:
    """Yields the names of a group's members that are defined elsewhere. A task has none."""
    if not _is_group(config):
        return
    for member in _as_list(config.get("task")):
        if not isinstance(member, dict):
            yield str(member)
        elif "group" in member and "task" in member:
            yield from _listed_in(member)
        elif not {"dataset_path", "custom_dataset", "include"} & (member.keys() | config.keys()):
            yield _name_of(member)
