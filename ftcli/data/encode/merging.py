"""Turns a conversation into an Example: each answer in the context that inference will give it, within the limit.

Every trained turn is tokenised as its own prompt and answer. A turn whose prompt begins with the sequence so far
extends it, which is the usual case; otherwise it starts a new sequence, and the prefix tree shares what is common.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.encode.image_processor import IMAGE_IN_TEXT, ImageProcessor, in_text
from ftcli.data.encode.long_chats import MANY_ANSWERS, Turn, turns_of_long_chat
from ftcli.data.encode.message_keys import require_keys_read
from ftcli.data.encode.rendering import OTHER_TEMPLATE, Chat, Renderer, end_of_text
from ftcli.data.encode.replies.reader import END_THINK, THINK
from ftcli.data.encode.tokens import MARK, Ids, Tokens, UnfitError, led_by
from ftcli.data.encode.truncation import shorten
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, Row, conversations_in
from ftcli.data.formats.images import MARKER
from ftcli.data.images.file import ImageError
from ftcli.data.images.ids import id_of, whole_images
from ftcli.data.packing import shared_prefix
from ftcli.data.records import DataError
from ftcli.errors import InputError
from ftcli.recipe.data import Overflow, Preprocessing, TrainOn

TOO_LONG = "too long"
EVEN_SHORTENED = "too long even with a shortened prompt"
NO_IMAGE = "have an <image> marker and no images column, so it is trained as text"
WINDOW = 2048  # tokens, for a model that states no context length


class Merged(NamedTuple):
    """The result of tokenising a row: one Example, one for each window of a document, or none if it is dropped."""

    examples: Sequence[Example] = ()
    dropped: str = ""  # the reason, if there are none
    truncated: bool = False
    length: int = 0  # of the longest sequence before any cut; 0 if the cap costs it nothing whatever its length
    lost: int = 0  # trained tokens that the cap cost
    warning: str = ""
    note: bytes = b""  # JSON that is stored with the row


@dataclass(frozen=True)
class Merger:
    """Joins each prompt's tokens with its answer's, and gives every token its loss weight."""

    tokens: Tokens
    renderer: Renderer
    options: Preprocessing
    cap: int | None
    vocabulary: int | None = None  # the model's, which may be smaller than the tokenizer's
    tools: list[dict[str, Any]] | None = field(default=None, kw_only=True)  # an agent's, for rows that list none
    images: ImageProcessor | None = field(default=None, kw_only=True)  # None if the model takes only text

    @property
    def stand_in(self) -> Message:
        """Returns a made-up answer that any template takes, for finding the prompt before it."""
        reasoning = "." if self.renderer.needs_reasoning else ""
        return Message("assistant", (Part("."),), weight=1.0, reasoning=reasoning)

    def merge(self, row: Row) -> Merged:
        """Tokenises one row. It raises a DataError for a row that the template or the model cannot take."""
        try:
            for chat in conversations_in(row):
                require_keys_read(chat.messages, self.options, self.renderer, partial(self.chat, chat, chat.messages))
            merged = self._merge(row)
            sequences = (sequence for example in merged.examples for sequence in example.sequences)
            highest_id = max((int(sequence.ids.max()) for sequence in sequences), default=0)
            if self.vocabulary and highest_id >= self.vocabulary:
                fix = "Use the tokenizer and template that belong to the model."
                raise UnfitError(f"the model has no embedding for {self.tokens.spelling(highest_id)}", fix)
        except (UnfitError, ImageError) as error:
            raise DataError(row.source, *error.args) from error
        if self.images and merged.examples and _has_marker(row):
            return merged._replace(warning=NO_IMAGE)
        return merged

    def _merge(self, row: Row) -> Merged:
        """Tokenises the kind of row that this class is for. Subclasses override it for pairs and prompts."""
        assert isinstance(row, Conversation | Document)
        if isinstance(row, Document):
            return self._windows(row)
        return self._conversation(row)

    def _conversation(self, row: Conversation) -> Merged:
        """Chooses the answers to train on, tokenises each as a turn, and fits them within the cap."""
        messages = row.messages
        has_weights = any(message.is_masked or message.weight not in (None, 1) for message in messages)
        if self.options.train_on == TrainOn.EVERYTHING and has_weights:
            raise UnfitError("has weights, and preprocessing.train_on is everything", "Remove one or the other.")
        weighted = [i for i, message in enumerate(messages) if message.weight]
        if self.options.train_on == TrainOn.LAST_ANSWER:
            weighted = weighted[-1:]
        if all(messages[i].blank for i in weighted):
            return Merged(dropped="no answer")
        answers = [i for i in weighted if not messages[i].blank and has_prompt(messages[:i])]
        if not answers:
            return Merged(dropped="no prompt")
        chat = self.chat(row, messages[: answers[-1] + 1])
        turns = self._turns(chat, messages, answers)
        length = max(turn.length for turn in turns)
        warning = max(turn.warning for turn in turns)
        if len(answers) < sum(i > 0 for i in weighted):  # an opening greeting is not expected to be trained
            warning = "have an answer that is not trained, because it or its prompt is blank"
        if self.cap is None or length <= self.cap:
            return Merged([self._join(row.source, turns)], length=length, warning=warning)
        kept, reason = self._fit(row, answers, turns, self.cap)
        lost = sum(len(turn.answer) for turn in turns) - sum(len(turn.answer) for turn in kept)
        if self.options.train_on == TrainOn.EVERYTHING:
            lost = length - max((turn.length for turn in kept), default=1)
        if not kept:
            return Merged(dropped=reason, length=length, lost=lost)
        return Merged([self._join(row.source, kept)], truncated=True, length=length, lost=max(lost, 0), warning=warning)

    def _turns(self, chat: Chat, messages: Sequence[Message], answers: list[int]) -> list[Turn]:
        """Returns a turn for each answer. A long chat's middle is skipped where that gives the same tokens."""

        def turn(index: int, skipped: range = range(0)) -> Turn:
            context = (*chat.messages[: skipped.start], *chat.messages[skipped.stop : index + 1])
            return self._turn(chat.having(*context), messages[index])

        roles = [message.role for message in messages]
        found = None
        if len(answers) >= MANY_ANSWERS:
            found = turns_of_long_chat(roles, answers, turn)
        return found or [turn(index) for index in answers]

    def _fit(self, row: Conversation, answers: list[int], turns: list[Turn], cap: int) -> tuple[list[Turn], str]:
        """Returns the turns as they fit within `cap` tokens, and the reason for dropping the row if none does."""
        if self.options.overflow == Overflow.TRUNCATE:
            return self._truncated(turns, cap), "prompt fills the length limit"
        if self.options.overflow != Overflow.TRUNCATE_PROMPT:
            return [], TOO_LONG

        def fits(messages: Sequence[Message]) -> bool:
            return self.last_turn(row, messages).length <= cap

        shortened = (shorten(row.messages[: i + 1], fits, self.options.keep_prompt) for i in answers)
        return [self.last_turn(row, messages) for messages in shortened if messages], EVEN_SHORTENED

    def _truncated(self, turns: list[Turn], cap: int) -> list[Turn]:
        """Cuts each turn's answer at `cap` tokens, and leaves out the turns whose prompts reach that."""
        kept = []
        too_long = []
        for turn in turns:
            if len(turn.prompt) < cap:
                kept.append(turn._replace(answer=turn.answer[: cap - len(turn.prompt)]))
            else:
                too_long.append(turn)
        # If prompts are trained too, the start of the first that is too long fills what is left of the limit.
        if self.options.train_on == TrainOn.EVERYTHING and too_long and all(turn.length < cap for turn in kept):
            turn = too_long[0]
            length = whole_images(np.frombuffer(turn.prompt, np.int32), cap)
            kept.append(turn._replace(prompt=turn.prompt[:length], answer=turn.answer[:0]))
        return kept

    def last_turn(self, row: Conversation, messages: Sequence[Message]) -> Turn:
        """Tokenises the last of `messages` as the answer to the others. `row` gives the tools and arguments."""
        return self._turn(self.chat(row, messages), messages[-1])

    def prompt_for(self, row: Conversation, context: Sequence[Message]) -> Ids:
        """Returns the tokens that ask the model to answer `context`. `row` gives the tools and arguments."""
        return self.last_turn(row, [*context, self.stand_in]).prompt

    def with_room(self, row: Conversation, context: Sequence[Message], room: int) -> Sequence[Message] | None:
        """Returns `context`, shortened until an answer of `room` tokens fits after it within the limit.

        It returns None if no shortening is enough. Unless `overflow` is truncate_prompt, it returns `context` as it is.
        """
        cap = self.cap
        if cap is None or self.options.overflow != Overflow.TRUNCATE_PROMPT:
            return context
        return shorten(context, lambda short: len(self.prompt_for(row, short)) + room <= cap, self.options.keep_prompt)

    def _turn(self, chat: Chat, answer: Message) -> Turn:
        """Tokenises the chat's last message as an answer, and all before it as the prompt."""
        text = self.renderer.turn(chat)
        if "\\ufdd0" in text.prompt or "\\ufdd0" in text.answer:  # the template has escaped MARK, as tojson may
            fix = "Remove it, or set preprocessing.special_tokens to parse."
            raise UnfitError("spells out a special token where the chat template cannot keep it as text", fix)
        if self.images and _images_in(chat):
            prompt_ids, answer_ids = self.images.encode_pair(self.tokens, text.prompt, text.answer, _images_in(chat))
        else:
            prompt_ids, answer_ids = self.tokens.encode_pair(text.prompt, text.answer)
        prompt_ids = led_by(self.renderer.leading_ids, prompt_ids)
        if not prompt_ids or text.stop_id not in answer_ids[-1:]:
            raise UnfitError("the tokenizer loses the prompt or the stop token", "Check the row and the tokenizer.")
        return Turn(prompt_ids, answer_ids, answer.weight or 0, text.warning)

    def _join(self, source: str, turns: list[Turn]) -> Example:
        """Joins turns that continue one another into one sequence, with a loss weight on each answer's tokens."""
        runs = [[turns[0]]]
        for before, turn in pairwise(turns):
            if turn.prompt[: before.length] == before.prompt + before.answer:
                runs[-1].append(turn)
            else:
                runs.append([turn])
        sequences: list[TokenSequence] = []
        for run in runs:
            ids = np.frombuffer(run[-1].prompt + run[-1].answer, np.int32)
            weights = np.zeros(len(ids), np.float32)
            if self.options.train_on == TrainOn.EVERYTHING:  # what an earlier sequence has trained is not trained again
                first_target = max([1, *(shared_prefix(ids, earlier.ids) for earlier in sequences)])
                weights[first_target:] = 1
                weights[ids < 0] = 0  # an image is given, and never predicted
            for turn in run:
                weights[len(turn.prompt) : turn.length] = turn.weight
            sequences.append(TokenSequence(ids, weights))
        return Example(source, tuple(sequences))

    def _windows(self, row: Document) -> Merged:
        """Tokenises a document, and cuts it into windows within the length limit.

        Each window repeats the last token of the window before, so that every token is a target exactly once.
        """
        if not row.text.strip():
            return Merged(dropped="no text")
        leading = self.tokens.leading_ids
        stop = end_of_text(self.tokens)
        ids = led_by(leading, self.tokens.encode_document(self._escaped(row.text, pre_rendered=True)))
        if row.ends and stop not in ids[-1:]:
            ids.append(stop)
        size = self.cap or WINDOW
        must_fit = self.options.split_documents is None and self.options.overflow in (Overflow.DROP, Overflow.ERROR)
        is_one_window = must_fit or self.options.split_documents is False
        length = len(ids) if is_one_window else 0  # a document that is split loses nothing to the limit
        if must_fit and length > size:
            return Merged(dropped=TOO_LONG, length=length, lost=length - 1)
        if len(ids) < 2:
            return Merged(dropped="no text")
        stride = size - len(leading) - 1  # the new tokens in each window after the first
        if stride < 1:
            return Merged(dropped="no room within the length limit")
        windows = [(ids[:size], 1)]  # each with the number of its first tokens that are not targets
        lost = max(0, length - size)
        for start in range(size, len(ids) - lost, stride):
            windows.append((leading + ids[start - 1 : start + stride], len(leading) + 1))
        sequences = [TokenSequence.of(window, [0.0] * skip + [1.0] * (len(window) - skip)) for window, skip in windows]
        examples = [Example(row.source, (sequence,)) for sequence in sequences]
        return Merged(examples, truncated=lost > 0, length=length, lost=lost)

    def chat(self, row: Conversation, messages: Sequence[Message]) -> Chat:
        """Returns the messages, with the row's tools and arguments, in the form that a chat template is given."""
        if any(message.images for message in messages):
            self._require_images(row.source)
        return Chat(
            [self._message(message) for message in messages],
            self._escaped(row.tools or self.tools or None),
            self._escaped(row.template_args),
        )

    def _require_images(self, source: str) -> None:
        """Raises an InputError unless the model and its template take images.

        That is not the fault of one row, so it is not skipped as a bad row.
        """
        if self.images is None:
            fix = "Give a vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            raise InputError(f"{source} has an image, and base_model takes only text.\n  {fix}")
        if self.renderer.template is None:
            raise InputError(f"{source} has an image, and there is no chat template to place it.\n  {OTHER_TEMPLATE}")

    def _content(self, message: Message) -> str:
        """Returns a message's text, in which each image is the text that stands for its id."""
        if not message.images:
            return str(self._escaped(message.content))
        pieces = []
        for image, parts in groupby(message.parts, lambda part: part.image):
            texts = [part.text for part in parts]
            if image:
                pieces.append(in_text(id_of(image)) * len(texts))
            else:
                pieces.append(self._escaped("".join(texts)))
        return "".join(pieces)

    def _message(self, message: Message) -> dict[str, Any]:
        """Returns a message as a chat template is given it, with only the other keys that the template reads."""
        fields: dict[str, Any] = {"role": message.role, "content": self._content(message)}
        if message.role == "assistant" and MARK in fields["content"] and self.renderer.template:
            for tag in (THINK, END_THINK):  # where these are special tokens, an answer that has them means them
                fields["content"] = fields["content"].replace(self.tokens.escape(tag), tag)
        if not (message.calls or message.reasoning or message.name or message.call_id or message.others):
            return fields
        ignored = () if self.options.ignore_message_keys == "all" else self.options.ignore_message_keys
        others = (message.others or {}).items()
        fields |= {key: value for key, value in others if key in self.renderer.fields and key not in ignored}
        if message.calls:
            fields["tool_calls"] = [call.as_written() for call in message.calls]
        extra = {"reasoning_content": message.reasoning, "name": message.name, "tool_call_id": message.call_id}
        fields |= {key: value for key, value in extra.items() if value}
        return fields | {key: self._escaped(fields[key]) for key in fields if key not in ("role", "content")}

    def _escaped(self, value: Any, pre_rendered: bool = False) -> Any:
        """Returns the value with any special token that its text spells out marked to stay text.

        `pre_rendered` says that the text may have been through a chat template, so the recipe must say what it means.
        """
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if MARK in value:
            raise UnfitError("holds U+FDD0, which is not a character", "Remove it.")
        spelt = self.tokens.reserved.search(value)
        if not spelt or self.options.special_tokens == "parse":
            return value
        if self.options.special_tokens == "auto" and (pre_rendered or self.renderer.template is None):
            fix = (
                "Set preprocessing.special_tokens to parse if the special token is meant, or to text if it is "
                "ordinary text."
            )
            raise UnfitError(f"spells out the special token {spelt[0]}", fix)
        return self.tokens.escape(value)


def _has_marker(row: Row) -> bool:
    """Returns whether the user's text has an <image> marker that has stayed text."""
    messages = (message for chat in conversations_in(row) for message in chat.messages)
    parts = (part for message in messages if message.role == "user" for part in message.parts)
    return any(MARKER in part.text and not part.image for part in parts)


def _images_in(chat: Chat) -> list[int]:
    return [int(image) for message in chat.messages for image in IMAGE_IN_TEXT.findall(message["content"])]


def has_prompt(context: Sequence[Message]) -> bool:
    """Returns whether the user's last message says anything; or, if the user has none, whether any message does."""
    for message in reversed(context):
        if message.role == "user":
            return not message.blank
    return any(not message.blank for message in context)
