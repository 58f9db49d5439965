"""Lists of messages and of tools, in OpenAI's form or ShareGPT's, to one form."""

from dataclasses import replace
from typing import Any

from ftcli.data.formats.columns import AS_PYTHON, as_text, column, parsed
from ftcli.data.formats.conversation import Call, Message, Part
from ftcli.data.formats.images import IMAGE_PARTS, image_part, is_image_in_a_result
from ftcli.data.records import DataError, Record, without_filler
from ftcli.errors import listing
from ftcli.recipe.shaping import holds_tools

_ROLES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot chatgpt",
    "call": "function_call tool_call",
    "tool": "tool function observation tool_response function_response ipython",
}
ROLES = {name: role for role, names in _ROLES.items() for name in names.split()}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_KEYS = {"role", "content", "from", "value", "name", "weight", "tool_calls", "function_call", *_REASONING}
_READ = {*_KEYS, "tool_call_id", "loss", "train", "refusal"}
# Keys whose meaning would be lost. Any other goes to the chat template, if that reads it.
_UNREAD = ("tools", "functions", "tool_call", "function_calls", "thought", "thoughts", "analysis")
MAX_MESSAGES = 2000  # under a template that rewrites earlier turns, tokens grow as the square of their number
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_answer(value: Any) -> bool:
    """Whether it is one message of the assistant's, whatever else it holds."""
    return isinstance(value, dict) and _is_message(value) and ROLES.get(_role(value)) in ("assistant", "call")


def holds_messages(value: Any) -> bool:
    """Whether a column that could be text is messages. An answer may well be JSON that happens to have a role."""
    if isinstance(value, str) and AS_PYTHON.match(value):
        return True
    if isinstance(value, dict):
        return _role(value) in ROLES and _is_message(value) and _given(value) <= _KEYS
    items = parsed(value)
    if not isinstance(items, list) or not all(isinstance(item, dict) and _is_message(item) for item in items):
        return False
    return any(_role(item) in ROLES or _given(item) == {"role", "content"} for item in items)


def _given(item: dict[str, Any]) -> set[str]:
    return {key for key, value in item.items() if value is not None}


def _is_message(item: dict[str, Any]) -> bool:
    if item.get("role") is not None:
        return bool(item.keys() & {"content", "tool_calls", "function_call"})
    return "from" in item and isinstance(item.get("value"), str)


def text_of_parts(value: Any) -> str | None:
    """The text, if `value` is one text part or a list of them."""
    parts = value if isinstance(value, list) else [value]
    texts = [part.get("text") if isinstance(part, dict) and _kind(part) in _TEXT_PARTS else None for part in parts]
    return "".join(map(str, texts)) if texts and all(isinstance(text, str) for text in texts) else None


def _kind(part: Any) -> Any:
    if not isinstance(part, dict):
        return None
    return "text" if _given(part) == {"text"} else part.get("type") if isinstance(part.get("type"), str) else None


def _role(item: dict[str, Any]) -> str:
    return str(item.get("role") or item.get("from") or "").strip().lower()


def with_usual_roles(record: Record, roles: dict[str, str]) -> Record:
    """Renames the roles of the record's messages, in whichever column they are. `roles` has each name's new role."""
    found = 0

    def renamed(value: Any) -> Any:
        nonlocal found
        held = parsed(value)
        if isinstance(held, dict) and _is_message(held):
            found += 1
            key = "role" if held.get("role") else "from"
            return held | {key: roles.get(_role(held), held[key])}
        before = found
        if isinstance(held, dict):
            held = {name: renamed(item) for name, item in held.items()}
        elif isinstance(held, list):
            held = [renamed(item) for item in held]
        return held if found > before else value  # JSON text that holds no message stays text

    fields = {name: renamed(value) for name, value in record.fields.items()}
    if not found:
        fix = "Remove roles, or put it under the sources that have messages."
        raise DataError(record.source, "has no messages, so roles has no effect", fix)
    return replace(record, raw=fields)


def read_messages(record: Record, name: str, trained: bool, before: list[Message]) -> list[Message]:
    """`before` and then the column's messages. `trained` says whether the assistant's are answers."""
    items = parsed(column(record, name))
    items = [items] if isinstance(items, dict) and _role(items) else items
    if not isinstance(items, list):
        as_text(items, record, name)
        fix = 'Write [{"role": "user", "content": "..."}, ...], in JSON with double quotes.'
        raise DataError(record.source, f"{name} is not a list", fix)
    if len(items) > MAX_MESSAGES:
        raise DataError(record.source, f"{name} is over the limit of {MAX_MESSAGES:,} messages", "Split it.")
    messages = list(before)
    for index, item in enumerate(items):
        _add(messages, _Item(record, f"{name}[{index}]", parsed(item)), trained)
    return messages


class _Item:
    """One object in a record, which names itself in its faults."""

    def __init__(self, record: Record, name: str, value: Any) -> None:
        self.record = record
        self.name = name
        if not isinstance(value, dict):
            raise self.fault("is not an object", 'Write one, as in {"role": "user", "content": "..."}.')
        self.value: dict[str, Any] = value

    def fault(self, cause: str, fix: str) -> DataError:
        return DataError(self.record.source, f"{self.name} {cause}", fix)

    def text(self, *keys: str) -> str:
        for key in keys:
            if self.value.get(key) not in (None, ""):
                return as_text(self.value[key], self.record, f"{self.name}.{key}")
        return ""

    def items(self, name: str, value: Any) -> list["_Item"]:
        value = parsed(value)
        values = value if isinstance(value, list) else [value] if value else []
        return [_Item(self.record, f"{self.name}.{name}[{i}]", parsed(one)) for i, one in enumerate(values)]


def _add(messages: list[Message], item: _Item, trained: bool) -> None:
    value = item.value
    role = ROLES.get(_role(value))
    if role is None:
        cause = f"has the role {item.text('role', 'from')[:60]}" if _role(value) else "has no role"
        raise item.fault(cause, "Use one of system, user, assistant and tool, or ShareGPT's human and gpt.")
    key = "content" if "content" in value and value.get("value") is None else "value"
    if len(value) == 2 and type(value.get(key)) is str and role in ("system", "user", "assistant"):  # the usual case
        weight = 1.0 if trained and role == "assistant" else None
        messages.append(Message(role, (Part(as_text(value[key], item.record, item.name)),), weight))
        return
    if role == "system" and key in value and _given(value) <= {"role", "from", "name"}:
        return  # a null system message is none
    for unread in filter(value.get, _UNREAD):
        raise item.fault(f"has {unread}, which would not be trained", "Use tool_calls, reasoning or a tools column.")
    listed = value.get(key) if role == "call" else value.get("tool_calls") or value.get("function_call")
    made = sum(len(message.calls) for message in messages) if listed else 0
    calls = tuple(_call(call, made + i) for i, call in enumerate(item.items("tool_calls", listed)))
    parts, reasoning = ((Part(""),), "") if role == "call" else _content(item, key)
    reasoning = item.text(*_REASONING) or reasoning
    if key not in value and not calls and not reasoning and not parts[0].text:
        raise item.fault(f"has no content (found: {listing(list(value))})", "Add it.")
    if role not in ("assistant", "call") and (calls or reasoning):
        raise item.fault("has reasoning or tool calls, and is not the assistant's", "Correct its role.")
    weight = _weight(item, answers=role in ("assistant", "call"))
    message = Message(role, parts, weight if trained else None, reasoning, calls, item.text("name"))
    if others := {name: without_filler(value[name]) for name in value if name in _given(value) - _READ}:
        message = message._replace(others=others)
    if role == "tool":
        message = _with_its_call(message._replace(call_id=item.text("tool_call_id")), messages)
    elif role == "call":  # ShareGPT writes what the assistant says and what it calls as separate turns
        message = message._replace(role="assistant", name="")
        if messages and messages[-1].role == "assistant" and messages[-1].weight == message.weight:
            said = messages.pop()
            message = said._replace(calls=said.calls + calls, others=message.others or said.others)
    messages.append(message)


def _content(item: _Item, key: str) -> tuple[tuple[Part, ...], str]:
    """The text with any images, and the reasoning."""
    content = item.value.get(key)
    if (text := text_of_parts(content)) is not None:
        return (Part(as_text(text, item.record, item.name)),), ""
    role = ROLES[_role(item.value)]
    if role == "user" and isinstance(content, list):  # Qwen's own form has no types
        content = [{**p, "type": "image"} if isinstance(p, dict) and _given(p) == {"image"} else p for p in content]
    kinds = list(map(_kind, content)) if isinstance(content, list) else []
    is_result = role == "tool" and not (kinds and any(map(is_image_in_a_result, content or ())))  # any JSON
    if is_result or not any(kinds) or (None in kinds and not set(kinds).intersection(_TEXT_PARTS + IMAGE_PARTS)):
        return (Part("" if content == [] and not is_result else item.text(key, "refusal")),), ""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content or ()]
    kinds = list(map(_kind, content))
    parts: list[Part] = []
    thoughts = []
    for kind, part in zip(kinds, item.items(key, content), strict=True):
        if kind in _TEXT_PARTS and "text" in part.value:
            before = parts.pop().text if parts and not parts[-1].fixed else ""
            parts.append(Part(before + part.text("text")))
        elif kind in IMAGE_PARTS and role == "assistant":
            raise item.fault("is an answer with an image", "Remove it: a model is trained to write text.")
        elif kind in IMAGE_PARTS:
            parts.append(image_part(part.value, item.record, part.name))
        elif kind in _REASONING:
            thoughts.append(part.text(*_REASONING, "text"))
        else:
            raise item.fault(
                f"has a part that is not text or an image ({str(kind)[:40]})",
                "Remove it: audio and video cannot be trained.",
            )
    return tuple(parts) or (Part(""),), "".join(thoughts)


def _weight(item: _Item, answers: bool) -> float | None:
    weight = next((item.value[key] for key in ("weight", "loss", "train") if item.value.get(key) is not None), None)
    if weight is not None and not (isinstance(weight, int | float) and 0 <= weight < 1e6):
        raise item.fault(f"has the weight {str(weight)[:40]}", "Write a number: 0 skips an answer, and 1 is usual.")
    if weight and not answers:
        raise item.fault("has a weight, and is not an answer", "Remove it; see preprocessing.train_on.")
    return None if not answers else 1.0 if weight is None else float(weight)


def _call(item: _Item, number: int) -> Call:
    function = item.items("function", item.value["function"])[0] if item.value.get("function") else item
    given: Any = next((function.value[key] for key in ("arguments", "parameters") if function.value.get(key)), {})
    arguments = without_filler(parsed(given))
    if not function.text("name"):
        raise item.fault("has no name", 'Write {"name": "...", "arguments": {...}}.')
    if not isinstance(arguments, dict):
        raise item.fault("has arguments that are not a JSON object", "Correct them.")
    as_text(arguments, item.record, item.name)
    return Call(item.text("id") or f"call{number:05}", function.text("name"), arguments)  # Mistral needs 9 characters


def _with_its_call(result: Message, before: list[Message]) -> Message:
    """Templates want a result's tool and call id. Results with neither answer the calls in order."""
    asked = next((i for i in reversed(range(len(before))) if before[i].role != "tool"), None)
    calls = before[asked].calls if asked is not None else ()
    answered = [message.call_id for message in before[(asked or 0) + 1 :]]
    matching = [call for call in calls if result.call_id in ("", call.id) and result.name in ("", call.name)]
    if not matching:
        return result
    if result.call_id:  # some data gives every call the same id
        call = matching[min(answered.count(result.call_id), len(matching) - 1)]
    else:
        call = next((call for call in matching if call.id not in answered), matching[-1])
    return result._replace(name=call.name, call_id=call.id)


def read_tools(record: Record, name: str) -> list[dict[str, Any]] | None:
    """The tools that a record's column lists, in OpenAI's form. `name` may instead be the tools of every row."""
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
