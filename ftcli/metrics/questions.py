"""Turns evaluation rows into questions: prompts to answer, each with its references, which are right answers.

The token store has no text, so the rows are read again from their files.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.cache.blocks import prompt_hash
from ftcli.data.cache.splits import Split
from ftcli.data.encode.merging import Merger, has_prompt
from ftcli.data.encode.replies.argument_types import Schema
from ftcli.data.encode.replies.reader import Reply
from ftcli.data.example import Example
from ftcli.data.formats.conversation import Call, Conversation, Message, Preference, PromptRow, Row
from ftcli.data.formats.detect import RAW_TEXT
from ftcli.data.formats.messages import holds_messages
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import Record
from ftcli.data.sources.files import Reading
from ftcli.data.sources.reading import read_all
from ftcli.generation.rollout import Rollout
from ftcli.recipe.data import Overflow, Task
from ftcli.recipe.evaluation import Turns
from ftcli.recipe.trainers import Common
from ftcli.rewards.transcript import Transcript, as_written, content_with_calls

_PROMPT_END = 64  # tokens, which hold all that opens the assistant's turn


class Reference(NamedTuple):
    """A right answer to a question."""

    text: str  # as the chat template writes it
    reply: Reply  # the same, in its parts
    calls: tuple[Call, ...] = ()
    tokens: int = 0

    @property
    def output(self) -> str:
        """Returns the text that an answer is compared with: stripped, and without its reasoning."""
        if self.reply.output is None:
            return self.text.strip()
        return self.reply.output.strip()


class Place(NamedTuple):
    """Identifies one answer of one record. It is the same in runs that tokenise the rows differently."""

    source: int
    record: int
    message: int  # not counting a system message, which only one of the runs may add


@dataclass(frozen=True)
class Question:
    """A prompt and its right answer. Free text may have several, from the rows that have the same prompt."""

    place: Place
    prompt: Example
    messages: list[dict[str, str]]  # as the row has them, with no template's markers
    listed: bool  # the row has them as a list
    columns: dict[str, Any]
    references: list[Reference]
    tools: list[Schema] = field(default_factory=list)
    written: int | None = None  # a hash of the prompt as the row has it, before any shortening

    @property
    def expected(self) -> str | None:
        """Returns the first reference's output, or None if there is no reference."""
        return self.references[0].output if self.references else None


class Response(NamedTuple):
    """A model's answer to a question."""

    text: str
    reply: Reply
    ids: list[int]
    stopped: bool
    probabilities: dict[str, float] | None = None  # of each label, if it was chosen among them
    transcript: Transcript | None = None  # of an agent, whose last turn the text is
    served_tokens: int | None = None  # as a server counted them. Its `ids` are another tokenizer's

    @classmethod
    def of(cls, rollout: Rollout) -> "Response":
        return cls(
            rollout.text, rollout.reply, rollout.sample.ids, rollout.sample.stopped, transcript=rollout.transcript
        )

    @property
    def fault(self) -> str:
        """Returns why the user's own agent failed on this question, or "" if it did not."""
        return self.transcript.fault if self.transcript else ""

    @property
    def output(self) -> str | None:
        """Returns the text that is scored, without its reasoning. It is None if the answer ended while reasoning."""
        return self.reply.output and self.reply.output.strip()


def answer_room(trainer: Common, cap: int | None, long_answer: int | None) -> int:
    """Returns how many tokens of the length limit `cap` a shortened prompt must leave for its answer.

    `long_answer` is the length of a long answer among the training rows, if that is known.
    """
    if cap is None or trainer.task in (Task.PROMPTS, Task.REWARDED):
        return trainer.longest_sample
    return min(long_answer or cap // 4, cap // 2)


@dataclass
class QuestionMaker:
    """Makes the questions of a split's rows, with the prompts that `generate` would build."""

    merger: Merger
    task: Task
    room: int  # the tokens that a prompt leaves for its answer; see `answer_room`
    turns: Turns
    cut: int = 0  # answers that the length limit cuts, and which so have no question

    def questions(self, rows: Split) -> list[Question]:
        """Returns a question for each row, or for each of its turns. Raw text has none."""
        if self.task in (Task.PROMPTS, Task.REWARDED):
            return [self._stored(prompt, place) for prompt, place in zip(rows, places(rows), strict=True)]
        chats = []
        for place, record, row in self._read(rows):
            chat = self._good(row)
            if chat:
                chats.append((place, record, chat))
        has_calls = any(message.calls for _, _, chat in chats for message in chat.messages)
        every_turn = self.turns == Turns.ALL or (self.turns == Turns.AUTO and has_calls)
        questions = []
        for place, record, chat in chats:
            answers = [i for i, message in enumerate(chat.messages) if _is_answer(message, chat.messages[:i])]
            if not every_turn:
                answers = answers[-1:]
            for index in answers:
                question = self._question(place._replace(message=index - _system_messages(chat)), record, chat)
                if question:
                    questions.append(question)
        return questions

    def chats(self, rows: Split, questions: Sequence[Question]) -> list[Conversation]:
        """Returns the conversation that each question's prompt was made from, with its tools and shortened alike."""
        wanted = {question.place[:2] for question in questions}
        read = {place[:2]: row for place, _, row in self._read(rows) if place[:2] in wanted}
        chats = []
        for question in questions:
            row = read[question.place[:2]]
            if isinstance(row, PromptRow):
                chat = row.prompt
                whole = chat.messages
            else:
                good = self._good(row)
                assert good is not None
                chat = good
                whole = chat.messages[: question.place.message + _system_messages(chat)]
            chats.append(chat._replace(messages=tuple(self.merger.with_room(chat, whole, self.room) or whole)))
        return chats

    def _read(self, rows: Split) -> Iterator[tuple[Place, Record, Row]]:
        """Reads the split's rows again from their files, leaving out sources of raw text."""
        wanted = set(places(rows))
        for number, share in enumerate(rows.shares):
            origin = share.origin
            if origin.store.summary.shapes.keys() == {RAW_TEXT} or not len(share.rows):
                continue
            parser = RecordParser(origin.source, self.task)
            for index, (_, record) in enumerate(read_all(origin.found, Reading(origin.source, parser.wanted))):
                place = Place(source=number, record=index, message=0)
                if place in wanted:
                    yield place, parser.mapped(record), parser.parse(record)

    def _good(self, row: Row) -> Conversation | None:
        """Returns the conversation with a row's good answer, such as a pair's chosen side, or None if it has none."""
        if isinstance(row, Preference):
            if self.task == Task.LABELLED and not row.rating:
                return None
            return row.sides[0]
        return row if isinstance(row, Conversation) else None

    def _question(self, place: Place, record: Record, chat: Conversation) -> Question | None:
        """Returns the question for the answer at `place`, or None if the length limit cuts that answer."""
        merger = self.merger
        *whole, answer = chat.messages[: place.message + _system_messages(chat) + 1]
        context = merger.with_room(chat, whole, self.room)
        turn = merger.last_turn(chat, [*(context or whole), answer])
        is_cut = merger.cap and turn.length > merger.cap and merger.options.overflow != Overflow.TRUNCATE_PROMPT
        if is_cut or not context:
            self.cut += 1
            return None
        text = merger.tokens.decode_after(turn.prompt[-1], list(turn.answer[:-1]))
        reference = self._reference(turn.prompt, text)._replace(calls=answer.calls, tokens=len(turn.answer) - 1)
        prompt = Example.of_prompt(turn.prompt, record.source)
        listed = any(message.role == "assistant" for message in context) or _has_list(record)
        tools = chat.tools or []
        messages = list(map(_as_written, context))
        return Question(place, prompt, messages, listed, record.fields, [reference], tools, prompt_hash(chat, whole))

    def _stored(self, prompt: Example, place: Place) -> Question:
        """Returns the question for a row that is only a prompt, whose record the token cache keeps."""
        record = prompt.record
        assert record is not None
        references = []
        if record.answer is not None:
            reference = self._reference(prompt.sequences[0].ids.tolist(), record.answer)
            references.append(reference._replace(tokens=len(self.merger.tokens.encode(record.answer))))
        return Question(place, prompt, record.messages, record.listed, record.columns, references)

    def _reference(self, prompt: Sequence[int], text: str) -> Reference:
        return Reference(text, reply_after(self.merger, prompt, text))


def with_references(questions: Sequence[Question]) -> list[Question]:
    """Joins the questions whose prompts are written alike. Each distinct answer becomes a reference."""
    groups: dict[int | Place, list[Question]] = {}
    for question in questions:
        key = question.place if question.written is None else question.written
        groups.setdefault(key, []).append(question)
    joined = []
    for group in groups.values():
        references = {reference.text: reference for question in group for reference in question.references}
        joined.append(replace(group[0], references=list(references.values())))
    return joined


def reply_after(merger: Merger, prompt: Sequence[int], text: str) -> Reply:
    """Splits an answer into reasoning, output and tool calls, allowing for what the prompt's end has opened."""
    return merger.renderer.replies.read(merger.tokens.decode(list(prompt[-_PROMPT_END:])), text)


def places(rows: Split) -> list[Place]:
    """Returns the place of each row of the split that is used. A document's windows stand in for messages."""
    sources = np.repeat(np.arange(len(rows.shares)), [len(share.rows) for share in rows.shares])
    records = np.concatenate([share.origin.store.record_numbers[share.rows] for share in rows.shares])
    table = np.stack([sources, records, rows.column("window")], 1)[rows.used]
    return [Place(*row) for row in table.tolist()]


def _system_messages(chat: Conversation) -> int:
    """Returns 1 if the conversation opens with a system message, and otherwise 0."""
    return sum(message.role == "system" for message in chat.messages[:1])


def _is_answer(message: Message, before: Sequence[Message]) -> bool:
    return bool(message.weight) and not message.blank and has_prompt(before)


def _has_list(record: Record) -> bool:
    return any(map(holds_messages, record.fields.values()))


def _as_written(message: Message) -> dict[str, str]:
    return {"role": message.role, "content": content_with_calls(as_written(message))}
