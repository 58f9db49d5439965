"""Reads lists of messages, in the forms of OpenAI, Anthropic, ShareGPT and LLaMA-Factory, into one form.

A key that is not read here stays with its message, in `others`. The chat template must then read it; see
encode/message_keys.py.
"""

from dataclasses import replace
from typing import Any

from ftcli.data.formats.columns import AS_PYTHON, as_text, column, parsed
from ftcli.data.formats.content import REASONING_KEYS, Content, given_keys, read_content, read_reasoning
from ftcli.data.formats.conversation import Message, Part
from ftcli.data.formats.images import UNFILLED
from ftcli.data.formats.items import Item
from ftcli.data.formats.tool_use import read_calls, split_call_turn, with_its_call
from ftcli.data.records import DataError, Record
from ftcli.errors import listing

_ROLES = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant gpt model bot chatgpt",
    "call": "function_call tool_call",
    "tool": "tool function observation tool_response function_response ipython",
}
ROLES = {name: role for role, names in _ROLES.items() for name in names.split()}
_WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss_scale"),
    *("loss", "loss_mask", "step_loss_mask", "train", "trainable", "training"),
)
_KEYS = {"role", "content", "from", "value", "name", "tool_calls", "function_call", *_WEIGHT_KEYS, *REASONING_KEYS}
MAX_MESSAGES = 2000  # under a template that rewrites earlier turns, tokens grow as the square of their number


def is_answer(value: Any) -> bool:
    """Returns whether a value is a single message of the assistant's, whatever other keys it has."""
    return isinstance(value, dict) and _is_message(value) and ROLES.get(_role(value)) in ("assistant", "call")


def holds_messages(value: Any) -> bool:
    """Returns whether the value of a column that could be text is really a message, or a list of them.

    The test is strict, because an answer may well be JSON that happens to have a role.
    """
    if isinstance(value, str) and AS_PYTHON.match(value):
        return True
    if isinstance(value, dict):
        is_plain = _role(value) in ROLES and given_keys(value) <= _KEYS
        return _is_message(value) and (is_plain or value.get("role") == "assistant")
    items = parsed(value)
    if not isinstance(items, list) or not all(isinstance(item, dict) and _is_message(item) for item in items):
        return False
    return any(_role(item) in ROLES or given_keys(item) == {"role", "content"} for item in items)


def _is_message(item: dict[str, Any]) -> bool:
    if item.get("role") is not None:
        return bool(item.keys() & {"content", "tool_calls", "function_call"})
    return "from" in item and isinstance(item.get("value"), str)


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
        if found > before:
            return held
        return value  # JSON text that holds no message stays text

    fields = {name: renamed(value) for name, value in record.fields.items()}
    if not found:
        fix = "Remove roles, or put it under the sources that have messages."
        raise DataError(record.source, "has no messages, so roles has no effect", fix)
    return replace(record, raw=fields)


def read_messages(record: Record, name: str, trained: bool, before: list[Message]) -> list[Message]:
    """Returns `before` and then the column's messages. `trained` says whether the assistant's are answers."""
    items = parsed(column(record, name))
    if isinstance(items, dict) and _role(items):
        items = [items]
    if not isinstance(items, list):
        as_text(items, record, name)  # which raises the better error for a value such as #N/A
        fix = 'Write [{"role": "user", "content": "..."}, ...], in JSON with double quotes.'
        raise DataError(record.source, f"{name} is not a list", fix)
    if len(items) > MAX_MESSAGES:
        raise DataError(record.source, f"{name} is over the limit of {MAX_MESSAGES:,} messages", "Split it.")
    messages = list(before)
    for index, item in enumerate(items):
        _add(messages, Item(record, f"{name}[{index}]", parsed(item)), trained)
    return messages


def _add(messages: list[Message], item: Item, trained: bool) -> None:
    """Appends the messages that an item of the list stands for. One with several results gives several."""
    value = item.value
    role = ROLES.get(_role(value))
    if role is None:
        cause = f"has the role {_role(value)[:60]}" if _role(value) else "has no role"
        raise item.fault(cause, "Use one of system, user, assistant and tool, or ShareGPT's human and gpt.")
    text = value.get("content", value.get("value"))
    if len(value) == 2 and type(text) is str and role in ("system", "user", "assistant"):  # the usual case
        weight = 1.0 if trained and role == "assistant" else None
        messages.append(Message(role, (Part(as_text(text, item.record, item.name)),), weight))
        return
    if role == "system" and value.keys() & {"content", "value"} and given_keys(value) <= {"role", "from", "name"}:
        return  # a null system message is none
    item.take("role")
    item.take("from")
    item.take_if("type", "message", "text", _role(value))
    item.take_if("prefix", False)
    content = _content(item, role, messages)
    for result in content.results:
        _add_result(messages, result, _content(result, "tool", messages))
    if role == "tool" and not content.results:
        _add_result(messages, item, content)
    elif content.parts or not content.results:
        _add_turn(messages, item, role, content, trained)
    last = messages[-1]
    others = (last.others or {}) | item.unread()
    if others:
        messages[-1] = last._replace(others=others)


def _content(item: Item, role: str, before: list[Message]) -> Content:
    """Returns all that a message says, whether in its content or under other keys."""
    if role == "call" and not item.value.get("tool_calls"):
        reasoning, words, calls = split_call_turn(item, item.take("content", "value"))
        content = Content([Part(as_text(words, item.record, item.name))], reasoning, item.children("value", calls))
    else:
        is_listed = isinstance(item.value.get("content"), list)
        images = 0
        if is_listed:
            images = sum(message.parts.count(UNFILLED) for message in before)
        content = read_content(item, role, images)
    reasoning = read_reasoning(item, *REASONING_KEYS)
    if reasoning:
        if content.reasoning not in ("", reasoning):
            raise item.fault("has reasoning in its content, and other reasoning beside it", "Remove one of them.")
        content.reasoning = reasoning
    has_calls = content.calls or item.value.get("tool_calls") or item.value.get("function_call")
    has_more_than_text = has_calls or content.reasoning
    if role not in ("assistant", "call") and has_more_than_text:
        raise item.fault("has reasoning or tool calls, and is not the assistant's", "Correct its role.")
    if not has_more_than_text and not item.value.keys() & {"content", "value", "refusal", "tool_use_id"}:
        raise item.fault(f"has no content (found: {listing(list(item.value))})", "Add it.")
    return content


def _add_result(messages: list[Message], item: Item, content: Content) -> None:
    item.take_if("is_error", False)
    name = item.text("name", "tool_name")
    call_id = item.text("tool_call_id", "tool_use_id", "call_id")
    is_masked = _weight(item, is_answer=False) == 0
    result = Message("tool", tuple(content.parts) or (Part(""),), name=name, call_id=call_id, is_masked=is_masked)
    messages.append(with_its_call(result, messages, item))


def _add_turn(messages: list[Message], item: Item, role: str, content: Content, trained: bool) -> None:
    is_answer = role in ("assistant", "call")
    weight = _weight(item, is_answer)
    name = item.text("name")
    message = Message(
        role="assistant" if is_answer else role,
        parts=tuple(content.parts) or (Part(""),),
        weight=weight if trained and is_answer else None,
        reasoning=content.reasoning,
        calls=read_calls(item, content.calls, messages),
        name="" if role == "call" else name,
        is_masked=weight == 0,
    )
    # ShareGPT writes what the assistant says and what it calls as separate turns.
    if role == "call" and messages and (messages[-1].role, messages[-1].weight) == ("assistant", message.weight):
        message = _joined(messages.pop(), message)
    messages.append(message)


def _joined(first: Message, second: Message) -> Message:
    words = "\n".join(filter(None, (first.content, second.content)))
    reasoning = "\n".join(filter(None, (first.reasoning, second.reasoning)))
    return first._replace(parts=(Part(words),), reasoning=reasoning, calls=first.calls + second.calls)


def _weight(item: Item, is_answer: bool) -> float:
    """Returns the product of a message's weights, so that a mask under any name holds.

    Only an answer can be trained, so on any other message a weight above 0 stays unread.
    """
    factors = {key: item.value[key] for key in _WEIGHT_KEYS if item.value.get(key) not in (None, "")}
    if isinstance(item.value.get("masked"), bool):  # torchtune's, which is true for a message that is not trained
        factors["masked"] = not item.value["masked"]
    weight = 1.0
    for key, factor in factors.items():
        if not (isinstance(factor, int | float) and 0 <= factor < 1e6):
            raise item.fault(f"has the {key} {factor!r:.40}", "Write a number: 0 skips an answer, and 1 is usual.")
        if is_answer or not factor:
            item.take(key)
            weight *= factor
    return weight
