"""Decides whether a tool's exception shows a defect in the tool, or may be its answer to the model's arguments.

A working tool raises too: `TABLE[key]` for an unknown key, or `raise ValueError` for a bad date. So an exception counts
against the tool only on evidence that other arguments would not have helped.
"""

import dis
import inspect
from collections.abc import Callable
from enum import Enum, auto
from types import ModuleType, TracebackType
from typing import Any

from ftcli.errors import causes


class Blame(Enum):
    """Says who is at fault for a failed tool call."""

    MODEL = auto()  # the arguments do not match the tool's parameters
    UNKNOWN = auto()
    TOOL = auto()


def blame_for(error: BaseException, function: Callable[..., Any], arguments: dict[str, Any]) -> Blame:
    """Returns who is at fault for an exception that `function(**arguments)` raised: the model, the tool, or unknown."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return Blame.MODEL

    if any(isinstance(cause, ConnectionError) for cause in causes(error)):
        return Blame.TOOL

    # A tool that runs the model's code raises NameError for the model's names.
    missing_name = _missing_name(error, function)
    if missing_name and missing_name not in str(list(arguments.values())):
        return Blame.TOOL

    # A tool that failed before it read any argument would have failed on every argument.
    code = getattr(inspect.unwrap(function), "__code__", None)
    for entry in _traceback_entries(error):
        if entry.tb_frame.f_code is code:
            if _may_have_read_arguments(entry):
                return Blame.UNKNOWN
            return Blame.TOOL
    return Blame.UNKNOWN


def _traceback_entries(error: BaseException) -> list[TracebackType]:
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _missing_name(error: BaseException, function: Callable[..., Any]) -> str | None:
    """Returns the variable, module, attribute or environment variable that the error says does not exist."""
    if isinstance(error, UnboundLocalError):  # as after an `if` that has no branch for the argument
        return None
    if isinstance(error, NameError | ImportError):
        return error.name
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return error.name
    if isinstance(error, AttributeError) and inspect.ismethod(function) and error.obj is function.__self__:
        # An attribute that another tool sets is missing only because the model has not called that tool.
        if error.name in _assigned_attributes(type(error.obj)):
            return None
        return error.name
    raised_in = _traceback_entries(error)[-1].tb_frame.f_globals.get("__name__")
    if isinstance(error, KeyError) and raised_in == "os":
        return str(error.args[0])
    return None


def _assigned_attributes(kind: type) -> set[str]:
    """Finds the attributes that any of the class's methods assigns to."""
    names = set()
    for _, method in inspect.getmembers(kind, inspect.isfunction):
        instructions = dis.get_instructions(inspect.unwrap(method))
        names |= {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
    return names


def _may_have_read_arguments(entry: TracebackType) -> bool:
    """Says whether any code that can have run before the failure uses a parameter.

    `self` counts as a parameter, because an environment's state follows from the model's earlier calls.
    """
    code = entry.tb_frame.f_code
    if "locals" in code.co_names:
        return True
    signature = inspect.getargs(code)
    parameters = {*signature.args, signature.varargs, signature.varkw}
    instructions = list(dis.get_instructions(code))

    # In a loop, code after the failing instruction can have run too.
    last_offset = entry.tb_lasti
    for instruction in instructions:
        if instruction.opcode in dis.hasjrel and instruction.argval <= last_offset:
            last_offset = max(last_offset, instruction.offset)

    for instruction in instructions:
        uses_variable = instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree
        # From Python 3.13, an instruction may load two variables, as in "a, b".
        if uses_variable and instruction.offset <= last_offset and parameters & set(instruction.argrepr.split(", ")):
            return True
    return False
