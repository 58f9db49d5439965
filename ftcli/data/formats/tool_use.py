"""A record's tools, the assistant's calls of them, and which result answers which call."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ftcli.data.formats.columns import as_text, column, parsed
from ftcli.data.formats.conversation import Call, Message, made_up_call_id
from ftcli.data.formats.items import Item
from ftcli.data.records import DataError, Record, without_filler
from ftcli.recipe.shaping import holds_tools

_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_WRITE_A_CALL = 'Write {"name": "...", "arguments": {...}}.'


def read_call(item: Item, number: int) -> Call:
    """Reads a call in OpenAI's, Anthropic's, LangChain's or Cohere's spelling. `number` counts the row's calls."""
    item.take_if("type", "function", "tool_call", "tool_use", "function_call")
    function = next(iter(item.children("function", item.take("function"))), item)
    name = function.text("name", "tool_name")
    arguments = without_filler(parsed(function.take("arguments", "parameters", "args", "input"))) or {}
    if not name:
        raise item.fault("has no name", _WRITE_A_CALL)
    if not isinstance(arguments, dict):
        raise item.fault("has arguments that are not a JSON object", "Correct them.")
    as_text(arguments, item.record, item.name)
    call_id = item.text("call_id", "tool_call_id") or item.text("id")
    return Call(call_id or made_up_call_id(number), name, arguments)


def split_call_turn(item: Item, value: Any) -> tuple[str, str, Any]:
    """Returns the reasoning, the words and the calls of ShareGPT's function_call turn.

    The calls are JSON, which may follow a block of reasoning. Each may be in <tool_call> tags, with words beside it.
    """
    if not isinstance(parsed(value), str):
        return "", "", value
    reasoning = ""
    if match := _THOUGHT_FIRST.fullmatch(value):
        reasoning, value = match[1].strip("\n"), match[2]
    tagged = [parsed(text) for text in _TAGGED_CALL.findall(value)]
    words = _TAGGED_CALL.sub("", value).strip() if tagged else ""
    calls = []
    for found in tagged or [parsed(value)]:
        if isinstance(found, str):
            raise item.fault("is a call that is not valid JSON", _WRITE_A_CALL)
        calls += found if isinstance(found, list) else [found]
    return reasoning, words, calls


def with_its_call(result: Message, before: Sequence[Message], item: Item) -> Message:
    """Gives a result the name and the id of its call, which templates want. A result with neither goes by order."""
    asked = next((i for i in reversed(range(len(before))) if before[i].role != "tool"), None)
    if asked is None or not (calls := before[asked].calls):
        return result
    matching = [call for call in calls if call.id == result.call_id]
    if not matching and (not result.call_id or _have_made_up_ids(before[: asked + 1])):
        matching = [call for call in calls if result.name in ("", call.name)]
    matching = [call for call in matching if call.name == result.name] or matching  # some data repeats an id
    if not matching and len(calls) > 1:
        cause = f"answers {(result.call_id or result.name)[:60]}, which is none of the calls before it"
        raise item.fault(cause, "Give it the id of its call, in tool_call_id.")
    if not matching:
        return result
    answered = [(message.call_id, message.name) for message in before[asked + 1 :]]
    for call in matching:
        if (call.id, call.name) not in answered:
            break
        answered.remove((call.id, call.name))
    return result._replace(name=call.name, call_id=call.id)


def _have_made_up_ids(messages: Sequence[Message]) -> bool:
    """Returns whether the row gave no id to the last message's last call."""
    number = sum(len(message.calls) for message in messages) - 1
    return messages[-1].calls[-1].id == made_up_call_id(number)


def with_results_in_order(messages: list[Message], source: str) -> list[Message]:
    """Puts each turn's results in the order of its calls. Most templates write no ids, so order is all that shows."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].calls if ordered and is_result else ()
        some = list(group)
        ordered += _in_order(some, calls, source) if len(calls) > 1 else some
    return ordered


def _in_order(results: list[Message], calls: Sequence[Call], source: str) -> list[Message]:
    ordered = []
    for call in calls:
        result = next((result for result in results if (result.call_id, result.name) == (call.id, call.name)), None)
        if result is None and results:
            cause = f"has no result for the call of {call.name}, so a later call's result would be taken for it"
            raise DataError(source, cause, "Add the result, or remove the call.")
        if result is not None:
            results.remove(result)
            ordered.append(result)
    return ordered + results


def read_tools(record: Record, name: str) -> list[dict[str, Any]] | None:
    """Returns the tools that a column lists, in OpenAI's form. `name` may instead be the tools of every row."""
    if holds_tools(name):
        record = Record(record.file, record.line, {"data.tools": name})
        name = "data.tools"
    value = without_filler(parsed(column(record, name, required=False)))
    as_text(value, record, name)
    if not value or (isinstance(value, str) and not value.strip()):
        return None
    tools = []
    for index, tool in enumerate(map(parsed, value if isinstance(value, list) else [value])):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            fix = 'Write a JSON list, as in [{"name": "...", "description": "...", "parameters": {...}}].'
            raise DataError(record.source, f"{name}[{index}] is not a tool with a name", fix)
        if function is tool:
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        tools.append(tool)
    return tools
