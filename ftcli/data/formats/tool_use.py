"""Reads a record's tools and the assistant's calls of them, and finds which result answers which call."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any

from ftcli.data.formats.columns import as_list, as_text, column_json, parsed
from ftcli.data.formats.conversation import Call, Message, made_up_call_id
from ftcli.data.formats.items import Item
from ftcli.data.records import DataError, Record, without_filler
from ftcli.recipe.shaping import holds_tools

_THOUGHT_FIRST = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_WRITE_A_CALL = 'Write {"name": "...", "arguments": {...}}.'


def read_calls(message: Item, in_content: list[Item], before: Sequence[Message]) -> tuple[Call, ...]:
    """Returns a message's calls. A call that it has in several places, as LangChain's logs do, counts once."""
    places = [in_content, *(message.children(key, message.take(key)) for key in ("tool_calls", "function_call"))]
    calls_before = 0
    if any(places):
        calls_before = sum(len(earlier.calls) for earlier in before)
    calls: list[Call] = []
    for items in places:
        elsewhere = [(call.name, call.arguments) for call in calls]
        read = [_call(item, calls_before + len(calls) + index) for index, item in enumerate(items)]
        calls += [call for call in read if (call.name, call.arguments) not in elsewhere]
    return tuple(calls)


def _call(item: Item, number: int) -> Call:
    """Reads a call in OpenAI's, Anthropic's, LangChain's or Cohere's spelling. `number` counts the row's calls."""
    item.take_if("type", "function", "tool_call", "tool_use", "function_call")
    function = next(iter(item.children("function", item.take("function"))), item)
    name = function.text("name", "tool_name")
    arguments = without_filler(parsed(function.take("arguments", "parameters", "args", "input"))) or {}
    if not name:
        raise item.fault("has no name", _WRITE_A_CALL)
    if not isinstance(arguments, dict):
        raise item.fault("has arguments that are not a JSON object", "Correct them.")
    as_text(arguments, item.record, item.name)  # raises if a value cannot be text
    call_id = item.text("call_id", "tool_call_id", "callId", "toolCallId", "toolUseId") or item.text("id")
    return Call(call_id or made_up_call_id(number), name, arguments)


def split_call_turn(item: Item, value: Any) -> tuple[str, str, Any]:
    """Returns the reasoning, the words and the calls of ShareGPT's function_call turn.

    The calls are JSON, which may follow a block of reasoning. Each may be in <tool_call> tags, with words beside it.
    """
    if not isinstance(parsed(value), str):
        return "", "", value
    reasoning = ""
    match = _THOUGHT_FIRST.fullmatch(value)
    if match:
        reasoning, value = match[1].strip("\n"), match[2]
    tagged = [parsed(text) for text in _TAGGED_CALL.findall(value)]
    words = ""
    if tagged:
        words = _TAGGED_CALL.sub("", value).strip()
    calls = []
    for found in tagged or [parsed(value)]:
        if isinstance(found, str):
            raise item.fault("is a call that is not valid JSON", _WRITE_A_CALL)
        calls += as_list(found)
    return reasoning, words, calls


def with_its_call(result: Message, before: Sequence[Message], item: Item) -> Message:
    """Gives a result the name and the id of its call, which templates want. A result with neither goes by order."""
    earlier_results = list(takewhile(lambda message: message.role == "tool", reversed(before)))
    calling = before[: len(before) - len(earlier_results)]
    calls = _open_calls(calling)
    if not calls:
        return result
    # Logs name the key of the id in many ways, so any key that ends in "id" may hold it.
    ids = [result.call_id]
    if not result.call_id:
        ids = [value for key, value in item.value.items() if key.lower().endswith("id")]
    matching = [call for call in calls if call.id in ids]
    named = [call for call in matching or calls if result.name in ("", call.name, f"functions.{call.name}")]
    if matching or not result.call_id or _have_made_up_ids(calling):
        matching = named or matching  # some data repeats an id
    if not matching and len(calls) > 1:
        cause = f"answers {(result.call_id or result.name)[:60]}, which is none of the calls before it"
        raise item.fault(cause, "Give it the id of its call, in tool_call_id.")
    if not matching:
        return result
    # Of several calls that match, take the first that has no result yet.
    answered = Counter((message.call_id, message.name) for message in earlier_results)
    candidates = [(call.id, call.name) for call in matching]
    waiting = Counter(candidates) - answered
    call_id, name = next(iter(waiting), candidates[-1])
    return result._replace(name=name, call_id=call_id)


def _open_calls(messages: Sequence[Message]) -> list[Call]:
    """Returns the calls of the assistant's messages at the end. Some logs give each call a message."""
    calling = list(takewhile(lambda message: message.calls, reversed(messages)))
    return [call for message in reversed(calling) for call in message.calls]


def _have_made_up_ids(messages: Sequence[Message]) -> bool:
    """Returns whether the row gave no id to the last message's last call."""
    number = sum(len(message.calls) for message in messages) - 1
    return messages[-1].calls[-1].id == made_up_call_id(number)


def with_results_in_order(messages: list[Message], source: str) -> list[Message]:
    """Puts each turn's results in the order of its calls. Most templates write no ids, so order is all that shows."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        calls = _open_calls(ordered) if is_result else []
        if len(calls) > 1:
            ordered += _in_order(list(group), calls, source)
        else:
            ordered += group
    return ordered


def _in_order(results: list[Message], calls: Sequence[Call], source: str) -> list[Message]:
    ordered: list[Message] = []
    for index, call in enumerate(calls):
        its_results = [result for result in results if (result.call_id, result.name) == (call.id, call.name)]
        if results and not its_results:
            cause = f"has no result for the call of {call.name}, so a later call's result would be taken for it"
            raise DataError(source, cause, "Add the result, or remove the call.")
        is_repeated = any((later.id, later.name) == (call.id, call.name) for later in calls[index + 1 :])
        if is_repeated:  # the later results are those of the later calls
            its_results = its_results[:1]
        for result in its_results:
            results.remove(result)
            ordered.append(result)
    return ordered


def read_tools(record: Record, name: str) -> list[dict[str, Any]] | None:
    """Returns the tools that a column lists, in OpenAI's form. `name` may instead be the tools of every row."""
    if holds_tools(name):
        record = Record(record.file, record.line, {"data.tools": name})
        name = "data.tools"
    value = column_json(record, name)
    as_text(value, record, name)  # raises if a value cannot be text
    if not value or (isinstance(value, str) and not value.strip()):
        return None
    tools = []
    for index, tool in enumerate(map(parsed, as_list(value))):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            fix = 'Write a JSON list, as in [{"name": "...", "description": "...", "parameters": {...}}].'
            raise DataError(record.source, f"{name}[{index}] is not a tool with a name", fix)
        if function is tool:
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        tools.append(tool)
    return tools
