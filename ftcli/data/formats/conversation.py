"""Defines what a record means in any data format: a conversation, a document, a preference, and so on."""

from typing import Any, NamedTuple

from ftcli.data.images.file import ImageFile


class Part(NamedTuple):
    """A piece of a message. Shortening a prompt never touches the fixed words of a column template."""

    text: str
    fixed: bool = False
    image: ImageFile | None = None  # which the text then only stands for


class Call(NamedTuple):
    """An assistant's call of a tool."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_written(self) -> dict[str, Any]:
        """Returns the call as chat templates take it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def made_up_call_id(number: int) -> str:
    """Returns an id for a call that has none. Mistral's templates need nine characters."""
    return f"call{number:05}"


class Message(NamedTuple):
    """One message of a conversation."""

    role: str  # system, user, assistant or tool
    parts: tuple[Part, ...]
    weight: float | None = None  # None unless it is an answer
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str = ""  # of the speaker or the tool
    call_id: str = ""  # the call that a tool's message answers
    others: dict[str, Any] | None = None  # its other keys, such as tool_plan, for a template that reads them
    is_masked: bool = False  # the row says that it is not to be trained

    @property
    def content(self) -> str:
        """Returns the text of all its parts."""
        if len(self.parts) == 1:  # the usual case, which is worth a shortcut
            return self.parts[0].text
        return "".join(part.text for part in self.parts)

    @property
    def images(self) -> list[ImageFile]:
        return [part.image for part in self.parts if part.image]

    @property
    def blank(self) -> bool:
        """Returns whether the row gave the message nothing, whatever fixed words a template put around that."""
        given = [part for part in self.parts if not part.fixed] or self.parts
        return not self.calls and not any(part.text.strip() for part in given) and not self.images


class Conversation(NamedTuple):
    """Messages to train on, with any tools that the assistant may call."""

    source: str
    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None
    given: list[str] | None = None  # of a made row: what its input gave to the first prompt, before any template

    @property
    def images(self) -> list[ImageFile]:
        return [image for message in self.messages for image in message.images]

    def context(self, answer: int = 0) -> tuple[Message, ...]:
        """Returns the messages before the first trained answer, or before the last if `answer` is -1.

        A greeting before the user's first message is no answer. If there is no answer, all messages are returned.
        """
        first_question = next((i for i, message in enumerate(self.messages) if message.role == "user"), 0)
        answers = [i for i, message in enumerate(self.messages) if message.weight and i > first_question]
        if answers:
            return self.messages[: answers[answer]]
        return self.messages


class Document(NamedTuple):
    """Raw text, which has no chat template."""

    source: str
    text: str
    ends: bool = True  # or the next record goes on with it


class Preference(NamedTuple):
    """A chosen and a rejected conversation, or one with a label. Their answers come after `shared` messages."""

    source: str
    sides: tuple[Conversation, ...]
    shared: int
    rating: float  # a pair's margin, or 1 for good and 0 for bad

    @property
    def prompt(self) -> Conversation:
        """Returns the conversation that its sides share, before their answers."""
        return self.sides[0]._replace(messages=self.sides[0].messages[: self.shared])


class PromptRow(NamedTuple):
    """A conversation that waits for its answer, and what a reward may ask about it."""

    source: str
    prompt: Conversation
    listed: bool  # the row has it as a list of messages
    answer: str | None
    columns: dict[str, Any] | None


class LabelledText(NamedTuple):
    """A text, or a pair of texts, for a classifier."""

    source: str
    prompt: Conversation  # with a message of the user's for each text
    labels: tuple[str, ...]  # as they are written. A number to predict is a label too
    is_list: bool  # the row lists its labels, so it may have any number of them

    @property
    def texts(self) -> list[str]:
        return [message.content for message in self.prompt.messages]

    @property
    def answer(self) -> str:
        return ", ".join(self.labels)


class Query(NamedTuple):
    """A query with its passages, for a reranker or an embedding model."""

    source: str
    prompt: Conversation  # with the query as its only message
    passages: tuple[str, ...]
    relevance: tuple[float, ...]  # of each passage. Above 0, it is a positive
    is_graded: bool  # a column gives the relevance, so the row may be only a part of what is known of its query

    @property
    def text(self) -> str:
        return self.prompt.messages[0].content

    @property
    def answer(self) -> str:
        return "\n".join(self.passages)


HeadRow = LabelledText | Query
Row = Conversation | Document | Preference | PromptRow | HeadRow


def conversations_in(row: Row) -> tuple[Conversation, ...]:
    """Returns a row's conversation, each side of a pair, or none for raw text."""
    if isinstance(row, Preference):
        return row.sides
    if isinstance(row, PromptRow | HeadRow):
        return (row.prompt,)
    if isinstance(row, Conversation):
        return (row,)
    return ()
