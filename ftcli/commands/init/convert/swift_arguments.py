"""Makes one config of ms-swift's arguments, whether they are on a script's command line, in a file, or both.

Besides the arguments, the config has `command` (sft, pt or rlhf), `ENV` as in ms-swift's own YAML files, and
`launcher` with the options of torchrun, accelerate or deepspeed.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftcli.commands.init.convert.ledger import Conversion, Unresolved, read_config
from ftcli.commands.init.convert.shell import Command, Word, read_commands
from ftcli.errors import InputError, first_line, listing

_PROGRAM = re.compile(r"(?:.*/)?(?P<program>swift|megatron)(?: |[./]cli[./])(?P<command>sft|pt|rlhf)(?:\.py)?")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "accelerate", "deepspeed")
_FLAG = re.compile(r"--(?P<name>[A-Za-z][\w-]*)(?:=(?P<value>.*))?", re.DOTALL)
_LISTS = re.compile(
    r"(\w+_)?(dataset|adapters)|target_(modules|parameters)|modules_to_save|new_special_tokens|report_to"
    r"|reward_(funcs|weights|model)|loss_weights|external_plugins|(freeze|trainable)_parameters"
)
_TEXTS = re.compile(r"system|(\w+_)?(model|revision|dataset|adapters|token)|new_special_tokens|response_prefix")
_SWITCHES = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
_MAPPINGS = ("columns", "model_kwargs", "deepspeed", "fsdp")


def of_script(c: Conversion) -> dict[str, Any]:
    """Returns the config of the one command in a shell script that trains with ms-swift."""
    commands = read_commands(c.path)
    for command in commands:
        if command.words and _FLAG.fullmatch(str(command.words[0])):
            cause = f"{c.path}, line {command.line}: this flag is not part of a command."
            raise InputError(f"{cause}\n  End the line before it with a backslash, and put nothing after that.")
    found = [(command, program) for command in commands for program in _programs(command.words)]
    if not found:
        fix = "Give a script with one of those commands. For another tool, give its config."
        raise InputError(f"{c.path} does not run swift sft, swift pt or swift rlhf.\n  {fix}")
    if len(found) > 1:
        lines = listing([str(command.line) for command, _ in found])
        cause = f"{c.path}: ftcli has no recipe for several runs, and lines {lines} each train."
        raise InputError(f"{cause}\n  Put the command that you want in a script of its own.")
    command, (match, start, end) = found[0]
    if match["program"] == "megatron":
        c.refuse(f"line {command.line}", "conversion for Megatron-SWIFT", "Give a script for swift sft, pt or rlhf.")
    if isinstance(command.folder, Unresolved):
        c.warnings.append(
            f"{command.folder.place}: only running `cd` tells where it leads, so check the recipe's paths"
        )
    elif command.folder:
        c.folder = Path(c.place(command.folder))
    words = command.words[end:]
    config: dict[str, Any] = {}
    if words and str(words[0]).endswith((".yaml", ".yml", ".json")):
        config = read_config(Path(c.place(words.pop(0))))
    config |= _flags(c, command, words)
    config["command"] = match["command"]
    environment = (config.pop("ENV", None) or {}) | command.environment
    sections = {"ENV": environment, "launcher": _launcher(c, command, command.words[:start])}
    return config | {name: section for name, section in sections.items() if section}


def _programs(words: list[Word]) -> list[tuple[re.Match[str], int, int]]:
    """Finds where a command's words name ms-swift's trainer. Returns each match, with its start and its end."""
    if words[:1] in (["echo"], ["printf"]):
        return []
    spans = [(start, start + count) for start in range(len(words)) for count in (1, 2) if start + count <= len(words)]
    matches = [(_PROGRAM.fullmatch(" ".join(map(str, words[start:end]))), start, end) for start, end in spans]
    return [(match, start, end) for match, start, end in matches if match and " " not in match[0][: match.start(1)]]


def _launcher(c: Conversion, command: Command, words: list[Word]) -> dict[str, Any]:
    """Returns the name and the options of the launcher among the words before the trainer, if there is one."""
    for index, word in enumerate(words):
        name = Path(str(word)).name
        if name in _LAUNCHERS:
            options = [word for word in words[index + 1 :] if word not in ("launch", "-m")]
            return {"name": name} | _flags(c, command, options)
    return {}


def _flags(c: Conversion, command: Command, words: list[Word]) -> dict[str, Any]:
    """Returns each flag's word or words. A flag with none is on, and of a repeated flag the last counts."""
    flags: dict[str, list[Word]] = {}
    values = None
    for word in words:
        flag = _FLAG.fullmatch(str(word))
        if flag:
            values = [] if flag["value"] is None else [flag["value"]]
            flags[flag["name"].replace("-", "_")] = values
        elif isinstance(word, Unresolved) and values != []:  # it may hold more flags
            cause = f"{c.path}, {word.place}: some arguments are known only by running the script."
            raise InputError(f"{cause}\n  Write them out, or set their variable in the script to plain text.")
        elif values is None:
            cause = f"{c.path}, line {command.line}: a word before the first flag is not a .yaml or .json config."
            raise InputError(f"{cause}\n  Remove it, or look for a space after a backslash.")
        else:
            values.append(word)
    for name, values in flags.items():
        if " " in values:
            cause = f"{c.path}: --{name} is followed by a backslash and a space, which ends the command."
            raise InputError(f"{cause}\n  Remove the space.")
    return {name: values[0] if len(values) == 1 else values or True for name, values in flags.items()}


def with_types(c: Conversion) -> dict[str, Any]:
    """Returns the config with its text read as ms-swift reads each argument: as a number, a switch, a list or JSON."""
    config = {}
    for key, value in c.config.items():
        if _LISTS.fullmatch(key) and value is not None and not isinstance(value, list):
            value = [value]
        if key in _MAPPINGS and str(value).startswith("{") and isinstance(value, str):
            try:
                value = json.loads(value)
            except ValueError as error:
                cause = f"{c.path}: {key} is not JSON: {first_line(error)}."
                raise InputError(f"{cause}\n  Put its names in double quotes, and all of it in single.") from error
        config[key] = value if _TEXTS.fullmatch(key) or key == "columns" else _typed(value)
    return config


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return _SWITCHES.get(value.lower(), value)  # a strategy of no becomes False, as it does in YAML
