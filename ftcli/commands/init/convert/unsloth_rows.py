"""Follows the steps by which an Unsloth script makes its rows, and turns its formatting into column templates."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from ftcli.commands.init.convert.ledger import Conversion, literal
from ftcli.commands.init.convert.python_script import Script
from ftcli.commands.init.convert.python_values import (
    END_OF_TEXT,
    MARK,
    START_OF_TEXT,
    Call,
    Function,
    Row,
    column_name,
    is_literal,
)
from ftcli.data.formats.detect import as_template
from ftcli.errors import InputError

# ftcli reads ShareGPT's roles itself, shuffles, and leaves out the columns that it does not use.
_NO_STEPS = ("standardize_sharegpt", "standardize_data_formats", "remove_columns", "select_columns", "shuffle")
_KEYS = {"system": "system", "user": "prompt", "assistant": "completion"}
_GIVE_THE_ROWS = "Save the rows as they should be trained, and give them: ftcli init DATA --from SCRIPT."


class PythonError(InputError):
    """This refuses rows that only the script's code could make. Data from the command line gets around it."""


@dataclass
class Rows:
    """This describes the rows after some of the script's steps."""

    loader: Call
    made: dict[str, Any] = field(default_factory=dict)  # the columns that the script's functions have made
    taken: dict[str, int] = field(default_factory=dict)  # the source's first or limit
    is_shuffled: bool = False
    split: Call | None = None  # the train_test_split that these are a side of
    side: str | None = None
    place: str = ""  # of the last function


def refuse_python(c: Conversion, place: str, what: str) -> NoReturn:
    """Raises that `what`, at this place of the script, is Python code which ftcli would have to run."""
    raise PythonError(f"{c.path}: {place}: ftcli has no way to run {what}.\n  {_GIVE_THE_ROWS}")


def formatted_rows(c: Conversion, script: Script, trainer_call: Call, key: str) -> Rows:
    """Returns the rows that the trainer's keyword `key` stands for, after any formatting_func."""
    rows = _rows(c, script, trainer_call.keywords.get(key), trainer_call.place)
    function = trainer_call.keywords.get("formatting_func")
    if function is not None:
        text = _applied(c, script, function, rows, trainer_call.place, is_batch=False)
        if not isinstance(text, str | Call):  # then it may be written for a batch
            text = _applied(c, script, function, rows, trainer_call.place, is_batch=True)
        rows.made[c.get("dataset_text_field") or "text"] = _only_item(text)
    return rows


def _rows(c: Conversion, script: Script, value: Any, place: str) -> Rows:
    """Follows the calls that lead from load_dataset to a value."""
    if not isinstance(value, Call):
        refuse_python(c, getattr(value, "place", place), "the code that makes the rows")
    if value.name == "load_dataset":
        return Rows(value)
    if value.name not in (*_NO_STEPS, "map", "select", "take", "rename_column", "train_test_split", "[]"):
        refuse_python(c, value.place, f"{value.name}(), which makes the rows")
    first = next(iter(value.arguments), None)
    rows = _rows(c, script, first if value.name.startswith("standardize") else value.receiver, value.place)
    if value.name == "map":
        _map(c, script, value, rows)
    elif value.name == "shuffle":
        rows.is_shuffled = True
    elif value.name == "rename_column" and list(map(type, value.arguments)) == [str, str]:
        rows.made[value.arguments[1]] = Row(rows.made).column(value.arguments[0])
    elif value.name == "train_test_split" and not rows.split:
        rows.split = value
    elif value.name == "[]" and not rows.side:
        rows.side = first
    elif value.name in ("select", "take") and _count(value) and not (rows.taken or rows.split):
        rows.taken = {"limit" if rows.is_shuffled else "first": _count(value)}
    elif value.name not in _NO_STEPS or (value.name.startswith("standardize") and len(value.keywords) > 0):
        refuse_python(c, value.place, f"this {value.name} of the rows")
    return rows


def _count(call: Call) -> int:
    """Returns the N of take(N) or select(range(N)), or else 0."""
    if call.name == "select" and call.arguments and getattr(call.arguments[0], "name", None) == "range":
        call = call.arguments[0]
    if len(call.arguments) == 1 and isinstance(call.arguments[0], int):
        return call.arguments[0]
    return 0


def _map(c: Conversion, script: Script, call: Call, rows: Rows) -> None:
    """Adds the columns that a map's function makes."""
    is_batch = call.keywords.get("batched", False)
    if not isinstance(is_batch, bool) or call.keywords.keys() & {"fn_kwargs", "with_indices", "input_columns", "**"}:
        refuse_python(c, call.place, "a map with these arguments")
    function = next(iter(call.arguments), call.keywords.get("function"))
    result = _applied(c, script, function, rows, call.place, is_batch)
    if isinstance(result, Row) and "**" not in result.made:
        rows.made = result.made
    elif isinstance(result, dict) and "**" not in result:
        rows.made |= {name: _only_item(value) if is_batch else value for name, value in result.items()}
    else:
        refuse_python(c, call.place, "the function that formats the rows")


def _applied(c: Conversion, script: Script, function: Any, rows: Rows, place: str, is_batch: bool) -> Any:
    """Returns what a formatting function gives for a row of placeholders."""
    if not isinstance(function, Function):
        refuse_python(c, place, "the function that formats the rows")
    rows.place = place
    return script.apply(function, [Row(dict(rows.made), is_batch)], {})


def _only_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def column_keys(c: Conversion, rows: Rows, trainer: str) -> dict[str, Any]:
    """Returns the column keys that give the text or the conversation which the script's functions make."""
    made = {name: value for name, value in rows.made.items() if column_name(value) != name}
    if not made:
        return {}
    keys = None
    text_field = c.get("dataset_text_field") or "text"
    if trainer == "sft" and "UnslothVisionDataCollator" in c.config:
        keys = _conversation(made.get("messages"), ("user", "assistant"))
    elif trainer == "sft" and text_field in made:
        keys = _text(c, made[text_field])
    elif trainer == "grpo" and made.keys() == {"prompt"}:
        keys = _conversation(made["prompt"], ("user",))
    if keys is None:
        refuse_python(c, rows.place or rows.loader.place, "the function that formats the rows")
    return keys


def _text(c: Conversion, value: Any) -> dict[str, Any] | None:
    """Returns the column keys for a formatted text, or for a conversation in the chat template. None is neither."""
    if isinstance(value, str):
        if not value.endswith(END_OF_TEXT):
            c.warn("dataset_text_field", "ftcli ends each text with the end-of-text token, and the script does not")
        text = _template(value.removesuffix(END_OF_TEXT))
        return {"text": text} if text else None
    if isinstance(value, Call) and value.name == "removeprefix" and _is_bos(value.arguments):
        value = value.receiver  # ftcli writes BOS once too
    if not (isinstance(value, Call) and value.name == "apply_chat_template" and len(value.arguments) == 1):
        return None
    options = dict(value.keywords)
    if options.pop("tokenize", True) is not False or options.pop("add_generation_prompt", False) is not False:
        return None
    if "tools" in options or not is_literal(options):
        return None
    c.set("preprocessing.chat_template_args", options or None)
    return _conversation(value.arguments[0], ("user", "assistant"))


def _is_bos(arguments: list[Any]) -> bool:
    return arguments in ([START_OF_TEXT], ["<bos>"], ["<s>"], ["<|begin_of_text|>"])


def _template(text: Any) -> str | None:
    """Returns text that is made from a row as a column template. Returns None for anything else."""
    if not isinstance(text, str):
        return None
    pieces = text.split(MARK)
    if not all(pieces[1::2]) or START_OF_TEXT in text:  # the tokenizer's tokens have no template
        return None
    pieces[::2] = map(literal, pieces[::2])
    pieces[1::2] = [str(as_template(name)) for name in pieces[1::2]]
    return "".join(pieces)


def _conversation(messages: Any, roles: tuple[str, ...]) -> dict[str, Any] | None:
    """Returns the column keys for a column of messages, or for messages of these roles after any system message."""
    if column_name(messages):
        return {"messages": column_name(messages)}
    if not isinstance(messages, list):
        return None
    if not all(isinstance(message, dict) and message.keys() == {"role", "content"} for message in messages):
        return None
    if tuple(message["role"] for message in messages) not in (roles, ("system", *roles)):
        return None
    keys: dict[str, Any] = {}
    for message in messages:
        parts = message["content"]
        if not isinstance(parts, list):
            parts = [{"type": "text", "text": parts}]
        texts = []
        for part in parts:
            match part:
                case {"type": "text", "text": text} if _template(text) is not None:
                    texts.append(_template(text))
                case {"type": "image", "image": image} if column_name(image) and "images" not in keys:
                    keys["images"] = column_name(image)
                    texts.append("<image>")
                case _:
                    return None
        keys[_KEYS[message["role"]]] = "".join(map(str, texts))
    return keys
