"""A record to a conversation or a document: by the recipe's column keys, or by a shape that its columns show."""

from dataclasses import dataclass
from functools import lru_cache

from ftcli.data.columns import as_text, column, fill
from ftcli.data.conversation import Conversation, Document, Message, Part
from ftcli.data.messages import holds_messages, parsed, read_messages, read_tools, text_of_parts
from ftcli.data.records import DataError, Record, loose, without_filler
from ftcli.errors import listing
from ftcli.recipe import template
from ftcli.recipe.data import TEMPLATES, Columns

RAW_TEXT = "raw text"
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "answer", "solution")
_SYSTEMS, _TOOLS, _TEMPLATE_ARGS = ("system", "system_prompt"), ("tools", "functions"), "chat_template_kwargs"
# Beside `text`, these suggest that the rows are examples of a task, and not documents.
_TARGETS = ("label", "labels", "category", "class", "intent", "target", "summary", "sentiment", "translation")
_NAME_THEM = 'Name the columns, as in data.prompt: "{a}" and data.completion: "{b}"; data.text: "{a}" is raw text.'


@dataclass(frozen=True)
class Shape:
    """Where the parts of a row are. Some are templates, and some name a column."""

    name: str
    unused: tuple[str, ...] = ()  # columns that might have been expected to count
    system: str | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    messages: str | None = None
    tools: str | None = None
    material: str | None = None  # Alpaca's input or Dolly's context, which follows the instruction
    history: str | None = None  # Alpaca's earlier exchanges
    template_args: str | None = None


def wanted_columns(columns: Columns) -> frozenset[str]:
    names = _named(columns)
    if not (columns.text or columns.messages or (columns.prompt and columns.completion)):
        names |= {*_CHATS, *_PROMPTS, *_ANSWERS, *_SYSTEMS, *_TOOLS, "context", "text"}
    return frozenset(names)


def _named(columns: Columns) -> set[str]:
    names = [name for key in TEMPLATES for name in template.columns(getattr(columns, key) or "")]
    names += filter(None, (columns.messages, columns.tools))
    return {loose(form) for name in names for form in (name, name.partition(".")[0])}


class Interpreter:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._shapes: dict[tuple[str, ...], Shape] = {}

    def shape(self, record: Record) -> Shape:
        names = tuple(record.fields)
        if names not in self._shapes:
            if len(self._shapes) > 1000:
                self._shapes.clear()
            self._shapes[names] = _recognise(record, self.columns)
        return self._shapes[names]

    def interpret(self, record: Record) -> Conversation | Document:
        shape = self.shape(record)
        if shape.text:
            text = Message("", fill(shape.text, record))
            return Document(record.source, "" if text.blank else text.content, ends=not record.continues)
        if shape.messages:
            messages = read_messages(record, shape.messages, True, [])
        else:
            messages = _side(record, shape.completion or "", "assistant", _prompt(record, shape))
            if (
                messages[-1].content == "[]"
                and (asked := _only_column(shape.prompt or ""))
                and holds_messages(column(record, asked))
            ):
                messages.pop()  # an empty list of messages, and not an answer in JSON
        if shape.system and (system := _system(record, shape.system)).content.strip():
            if not messages or messages[0].role != "system":
                messages.insert(0, system)
            elif messages[0].content != system.content:
                cause = (
                    f"has its own system message as well as {'data.system' if self.columns.system else shape.system}"
                )
                raise DataError(record.source, cause, "Remove one of them.")
        tools = read_tools(record, shape.tools) if shape.tools else None
        arguments = without_filler(parsed(column(record, shape.template_args))) or None if shape.template_args else None
        if arguments is not None and not isinstance(arguments, dict):
            raise DataError(record.source, f"{shape.template_args} is not an object", "Correct the row.")
        as_text(arguments, record, _TEMPLATE_ARGS)
        return Conversation(record.source, tuple(messages), tools, arguments)


def _recognise(record: Record, columns: Columns) -> Shape:
    if columns.text:
        return Shape(RAW_TEXT, text=columns.text)
    named = _named(columns)
    free = {loose(name): name for name in record.fields if loose(name) and loose(name) not in named}
    if columns.prompt and columns.completion:
        missed = tuple(free[name] for name in (*_SYSTEMS, *_TOOLS) if name in free)
        return Shape("templates", missed, columns.system, columns.prompt, columns.completion, tools=columns.tools)

    def take(names: tuple[str, ...], key: str = "") -> str | None:
        """The first of `names` that the row has. If `key` would settle it, several are an error."""
        present = [name for name in names if name in free]
        if key and len(present) > 1 and present[0] != names[0]:
            cause = f"has several columns that could be the {key}: {listing([free[name] for name in present])}"
            raise DataError(record.source, cause, f'Choose, as in data.{key}: "{{{present[0]}}}".')
        if len(alike := [name for name in record.fields if loose(name) in present[:1]]) > 1:
            raise DataError(
                record.source, f"has the columns {listing(alike)}", "Name one in a template, or rename one."
            )
        return free.pop(present[0]) if present else None

    chat = columns.messages or (None if columns.prompt or columns.completion else take(_CHATS))
    if chat:
        first = parsed(next(iter(items), None)) if isinstance(items := parsed(column(record, chat)), list) else None
        name, parts = "ShareGPT" if isinstance(first, dict) and "from" in first else "messages", {"messages": chat}
    else:
        asked = None if columns.prompt else take(_PROMPTS[:-1], "prompt") or take(_PROMPTS[-1:])
        answer = None if columns.completion else take(_ANSWERS, "completion")
        if not (columns.prompt or asked) or not (columns.completion or answer):
            return _raw_text(record, columns, free, alone=not asked and not answer)
        parts = {"prompt": columns.prompt or _bare(asked), "completion": columns.completion or _bare(answer)}
        name = " and ".join(loose(one) if one else "a template" for one in (asked, answer))
        name = {"instruction and output": "Alpaca", "instruction and response": "Dolly"}.get(name, name)
        if asked and loose(asked) != "prompt":
            parts |= {"material": take(("input", "context")) or "", "history": take(("history",)) or ""}
    own_system = None if columns.system or columns.prompt else take(_SYSTEMS)
    system, tools = columns.system or (own_system and _bare(own_system)), columns.tools or take(_TOOLS)
    arguments = take((_TEMPLATE_ARGS,))
    return Shape(name, tuple(free.values()), system=system, tools=tools, template_args=arguments, **parts)


def _bare(name: str | None) -> str:
    return f"{{{loose(name or '')}}}" if template.columns(f"{{{name}}}") != (name,) else f"{{{name}}}"


def _raw_text(record: Record, columns: Columns, free: dict[str, str], alone: bool) -> Shape:
    """`alone` says that the row has neither half of a prompt and an answer."""
    given = any(getattr(columns, key) for key in Columns.model_fields)
    if given and list(record.fields) == ["text"]:
        raise DataError(
            record.source, "is raw text, which the column keys do not fit", 'Give its source text: "{text}".'
        )
    if given or not alone or "text" not in free or free.keys() & _TARGETS:
        cause = f"is in no shape that ftcli knows (columns: {listing([name for name in record.fields if name])})"
        raise DataError(record.source, cause, _NAME_THEM)
    text = _bare(free.pop("text"))
    return Shape(RAW_TEXT, tuple(free.values()), text=text)


def _system(record: Record, text: str) -> Message:
    in_parts = text_of_parts(column(record, name)) if (name := _only_column(text)) else None
    return Message("system", fill(text, record) if in_parts is None else (Part(as_text(in_parts, record, "system")),))


def _prompt(record: Record, shape: Shape) -> list[Message]:
    messages = []
    for pair in (parsed(column(record, shape.history)) or []) if shape.history else []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(record.source, f"{shape.history} is not a list of pairs", 'Write [["ask", "answer"], ...].')
        asked, answer = ((Part(as_text(text, record, "history")),) for text in pair)
        messages += [Message("user", asked), Message("assistant", answer, 1.0)]
    messages = _side(record, shape.prompt or "", "user", messages)
    if shape.material and (material := as_text(column(record, shape.material), record, shape.material)).strip():
        last = messages.pop()
        before = () if last.blank else (*last.parts, Part("\n\n", fixed=True))
        messages.append(last._replace(parts=(*before, Part(material))))
    return messages


def _side(record: Record, text: str, role: str, before: list[Message]) -> list[Message]:
    trained = role == "assistant"
    if name := _only_column(text):
        value = column(record, name)
        if holds_messages(value) or (value == [] and not trained):
            return read_messages(record, name, trained, before)
    return [*before, Message(role, fill(text, record), 1.0 if trained else None)]


@lru_cache(maxsize=256)
def _only_column(text: str) -> str | None:
    pieces = template.split(text)
    return pieces[1] if len(pieces) == 3 and not pieces[0] + pieces[2] else None
