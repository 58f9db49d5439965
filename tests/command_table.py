"""Prints docs/reference/commands.md from the commands' own help. `make generated` runs it."""

from enum import EnumType
from typing import Literal, get_args, get_origin, get_type_hints

import typer

from ftcli.cli.app import app

HEAD = """# Commands and flags

This page lists every command with its arguments and flags, as `ftcli COMMAND --help` does. `make generated` writes it.
"""


def cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def choices_of(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, EnumType):
        return list(annotation)
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def row(parameter, annotation):
    if parameter.param_type_name == "argument":
        name = parameter.metavar or parameter.name.upper()
    else:
        name = ", ".join(parameter.opts)
        if not parameter.is_flag:
            choices = choices_of(annotation)
            name += " " + (parameter.metavar or ("{" + ",".join(choices) + "}" if choices else "VALUE"))
    has_default = parameter.default not in (None, "", ()) and parameter.default is not False
    default = f"`{parameter.default}`" if has_default else ""
    return f"| `{name.replace('|', ' or ')}` | {default} | {cell(parameter.help or '')} |\n"


def page():
    sections = [HEAD]
    for name, command in typer.main.get_command(app).commands.items():
        examples = "\n".join(command.epilog.split("\n\n")[1:])
        hints = get_type_hints(command.callback)
        shown = [parameter for parameter in command.params if not parameter.hidden]
        rows = "".join(row(parameter, hints.get(parameter.name)) for parameter in shown)
        table = f"| Argument or flag | Default | Meaning |\n|---|---|---|\n{rows}"
        sections.append(f"## {name}\n\n{command.help}\n\n```sh\n{examples}\n```\n\n{table}")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
