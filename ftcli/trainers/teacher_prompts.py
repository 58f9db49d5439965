"""Gives a teacher prompts of its own: with a context that the student lacks, or in its own template and tokens.

The token cache keeps each row's conversation beside the student's tokens. The teacher's prompt is rendered from that,
and the student's answer follows it. Each answer is a sequence, and the prefix tree shares what they have in common.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ftcli.data.encode.chat_turns import ChatRenderer
from ftcli.data.encode.merging import Merged, Merger, has_prompt
from ftcli.data.encode.prompts import PromptMerger, conversation_of
from ftcli.data.encode.rendering import end_of_text
from ftcli.data.encode.tokens import UnfitError
from ftcli.data.example import Example, PromptRecord, TokenSequence
from ftcli.data.formats.columns import fill
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, PromptRow, Row
from ftcli.data.records import Record
from ftcli.disk.fingerprint import file_digest, value_digest
from ftcli.forward.head.top_k import TopK
from ftcli.generation.rollout import prompt_of
from ftcli.generation.types import Ids
from ftcli.trainers.alignment import Aligner
from ftcli.trainers.teachers import TeacherView

_CONTEXT = "teacher_context"  # the column of a row's record that holds its own part of the context


@dataclass(frozen=True)
class TeacherPrompts(TeacherView):
    """Puts each of the student's answers after the teacher's prompt for it."""

    student: Merger
    teacher: Merger  # the student's, unless the teacher has its own tokenizer
    max_length: int | None  # the teacher's positions
    context: str = ""  # for every row
    aligner: Aligner | None = None  # if the teacher has its own tokenizer

    def for_teacher(self, example: Example) -> Example:
        """Returns a sequence for each answer. In other tokens a sample may pass the teacher's positions, and is cut."""
        return Example(example.source, tuple(sequence.cut(self.max_length) for sequence in self.uncut(example)))

    def uncut(self, example: Example) -> Iterator[TokenSequence]:
        """Yields the teacher's sequence for each of the example's answers."""
        aligner = self._aligner_for(example)
        answers = [(sequence.ids, span) for sequence in example.sequences for span in _answers(sequence)]
        if not answers:
            return
        prompts = self._prompts(example, [ids[: span.start] for ids, span in answers])
        for prompt, (ids, span) in zip(prompts, answers, strict=True):
            answer = ids[span].tolist()
            if aligner:
                # A sequence needs a target. The stop token matches no text, so it teaches nothing here.
                answer = aligner.teacher_ids(answer) or self.teacher.renderer.stop_ids[:1]
            yield TokenSequence.of([*prompt.tolist(), *answer], [0.0] * len(prompt) + [1.0] * len(answer))

    def for_student(self, example: Example, read: Example, scores: list[TopK]) -> list[TopK]:
        aligner = self._aligner_for(example)
        by_answer = zip(read.sequences, scores, strict=True)
        columns = []
        for sequence in example.sequences:
            parts = []
            for span in _answers(sequence):
                theirs, top = next(by_answer)
                if aligner:
                    top = aligner.carried(sequence.ids[span].tolist(), theirs.ids[theirs.weights > 0].tolist(), top)
                parts.append(top)
            columns.append(TopK.joined(parts))
        return columns

    def _aligner_for(self, example: Example) -> Aligner | None:
        if self.aligner and example.record is None:  # raw text has no template
            return replace(self.aligner, student_lead="", teacher_lead="")
        return self.aligner

    def to_sample_from(self, example: Example) -> Ids:
        """Returns the teacher's tokens for the prompt that the student's sample of this example follows."""
        return self._prompts(example, [prompt_of(example)])[0]

    def _prompts(self, example: Example, students: list[Ids]) -> list[Ids]:
        """Returns the teacher's tokens for each of these prompts of the example, which are in the student's."""
        record = example.record
        if record is None:
            return list(map(self._start_of_text, students))
        chat = conversation_of(example)
        told = [self._with_context(messages, record) for messages in self._messages_behind(chat, students)]
        try:
            return [np.array(self.teacher.prompt_for(chat, messages), np.int32) for messages in told]
        except UnfitError as error:
            fix = "Give a teacher whose chat template takes such rows."
            raise UnfitError(f"cannot be given to the teacher: {error.args[0]}", fix) from error

    def _messages_behind(self, chat: Conversation, prompts: list[Ids]) -> list[Sequence[Message]]:
        """Returns, for each of the student's prompts, the first messages of the chat that it was made from."""
        if not any(message.weight for message in chat.messages):  # the row is only a prompt
            return [chat.messages]
        contexts = [chat.messages[:index] for index, message in enumerate(chat.messages) if message.weight]
        by_tokens = {
            self.student.prompt_for(chat, context).tobytes(): context for context in filter(has_prompt, contexts)
        }
        if any(prompt.tobytes() not in by_tokens for prompt in prompts):
            fix = "Set preprocessing.overflow to drop, or raise the length limit."
            raise UnfitError(
                "has an answer whose prompt is shortened, so the teacher cannot be given the same prompt", fix
            )
        return [by_tokens[prompt.tobytes()] for prompt in prompts]

    def _with_context(self, messages: Sequence[Message], record: PromptRecord) -> Sequence[Message]:
        """Puts the context at the start of the system message, or of the first message if the template has none."""
        context = "\n\n".join(filter(str.strip, (self.context, record.columns.get(_CONTEXT, ""))))
        if not context:
            return messages
        renderer = self.teacher.renderer
        first, *others = messages
        if first.role != "system" and isinstance(renderer, ChatRenderer) and renderer.chat.keeps_system:
            return [Message("system", (Part(context),)), *messages]
        return [first._replace(parts=(Part(f"{context}\n\n"), *first.parts)), *others]

    def _start_of_text(self, students: Ids) -> Ids:
        """Returns the teacher's tokens for what a window of raw text has before its first target."""
        assert self.aligner is not None
        tokens = self.teacher.tokens
        words = [token for token in students.tolist() if token not in self.student.tokens.special_ids]
        ids = [*tokens.leading_ids, *self.aligner.teacher.encode(self.aligner.student.text(words))]
        return np.array(ids or [end_of_text(tokens)], np.int32)

    def digest(self) -> str:
        """Returns a digest of all that decides whether the teacher can read a row, this code included."""
        renderer = self.teacher.renderer
        rendering = self.teacher.tokens.digest(), renderer.templates, renderer.sample
        return value_digest([rendering, self.max_length, self.context, file_digest(Path(__file__))])


def _answers(sequence: TokenSequence) -> list[slice]:
    """Returns the place of each unbroken run of targets."""
    edges = np.flatnonzero(np.diff(sequence.weights != 0, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))


@dataclass(frozen=True)
class TeacherMerger(PromptMerger):
    """Tokenises rows for the student, and stores what the teacher's prompts are made from.

    It makes those prompts too, so that a row which the teacher cannot read is a bad row before training starts.
    """

    prompts: TeacherPrompts = field(kw_only=True)
    template: str | None = field(kw_only=True)  # of each row's part of the context
    cache_key: int = field(kw_only=True)  # stands for those two, since the token cache goes by a merger's numbers

    @classmethod
    def of(cls, prompts: TeacherPrompts, template: str | None, longest_sample: int) -> "TeacherMerger":
        """Makes the merger from the student's."""
        cache_key = int(value_digest([prompts.digest(), template]), 16)
        fields: dict[str, Any] = vars(prompts.student) | {"longest_sample": longest_sample}
        return cls(**fields, prompts=prompts, template=template, cache_key=cache_key)

    def _merge(self, row: Row) -> Merged:
        merged = super()._merge(row) if isinstance(row, PromptRow) else Merger._merge(self, row)
        if not merged.examples or (isinstance(row, Document) and not self.prompts.aligner):
            return merged  # a context for raw text is refused later, for the run as a whole
        if not isinstance(row, PromptRow | Document):
            note = PromptRecord([], True, None, {_CONTEXT: self._filled(row.source, {})}, row)
            merged = merged._replace(note=json.dumps(note._asdict(), default=lambda _: None).encode())
        record = PromptRecord.from_json(merged.note) if merged.note else None
        for example in merged.examples:
            self._require_room(replace(example, record=record))
        return merged

    def _note(self, row: PromptRow, messages: Sequence[Message]) -> bytes:
        note = json.loads(super()._note(row._replace(columns=None), messages))
        note["columns"] = {_CONTEXT: self._filled(row.source, row.columns or {})}
        note["conversation"] = row.prompt._replace(messages=tuple(messages))
        return json.dumps(note, default=lambda _: None).encode()

    def _filled(self, source: str, columns: dict[str, object]) -> str:
        """Returns a row's part of the context. It raises a DataError if the row lacks a column."""
        file, _, line = source.rpartition(":")
        return "".join(part.text for part in fill(self.template or "", Record(file, int(line), columns)))

    def _require_room(self, example: Example) -> None:
        """Raises an UnfitError if an answer or a sample would pass the teacher's positions."""
        lengths = [len(sequence) for sequence in self.prompts.uncut(example)]
        if self.longest_sample:
            sample = self.longest_sample
            if self.cap:
                sample = min(sample, self.cap - len(prompt_of(example)))
            lengths.append(len(self.prompts.to_sample_from(example)) + sample)
        limit = self.prompts.max_length
        if limit and max(lengths) > limit:
            fix = "Shorten the teacher's context, or lower max_new_tokens or preprocessing.global_max_sequence_length."
            raise UnfitError(f"can have {max(lengths):,} tokens for the teacher, which takes {limit:,}", fix)
