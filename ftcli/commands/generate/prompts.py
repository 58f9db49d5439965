"""What a person asks, typed or in a file, to the tokens that training would have made of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ftcli.build.agent import with_tools
from ftcli.build.tokenizer import merger_for
from ftcli.commands.saved_run import Model
from ftcli.data.encode.merging import has_prompt
from ftcli.data.encode.preference_pairs import RewardMerger
from ftcli.data.encode.tokens import UnfitError, led_by
from ftcli.data.example import Example, PromptRecord, TokenSequence
from ftcli.data.formats.columns import parsed
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, Preference, PromptRow, Row
from ftcli.data.formats.images import MARKER
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import ValueMapper, selected, value_of
from ftcli.data.images.file import ImageError
from ftcli.data.images.ids import image_ids
from ftcli.data.records import DataError, Record, loose
from ftcli.data.sources.files import Reading
from ftcli.data.sources.reading import find, read_all
from ftcli.errors import InputError, listing
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Format, Overflow, Source, Task, format_of
from ftcli.recipe.shaping import holds_tools
from ftcli.rewards.toolbox import Description

_TYPED = "the prompt"  # a place
_ANSWER, _IMAGES = "typed answer", "--image"  # columns


class EncodedPrompt(NamedTuple):
    """One row of a file of prompts, as tokens or with the reason why it has none."""

    record: Record
    example: Example | None
    error: str = ""  # why there is none


class PromptEncoder:
    """Tokenises prompts with the run's own column templates, system message and chat template."""

    def __init__(self, model: Model, system: str | None, observer: Observer, tools: Description | None = None) -> None:
        recipe = model.recipe
        self.stored = model.stored
        self.observer = observer
        self.trained = model.merger  # with the length limit, and the way of shortening a prompt
        self.context = context_length(model.base.text_config)
        whole = recipe.preprocessing.model_copy(update={"global_max_sequence_length": None, "overflow": Overflow.DROP})
        merger = merger_for(whole, model.base, Task.SCORED_PAIRS if self.stored.scores else Task.PROMPTS, 1)
        self.merger = with_tools(merger, tools)
        self.prompts = Task.REWARDED if tools else Task.PROMPTS  # an environment is reset from a row's columns
        self.source, *others = self.stored.chat_sources
        if any((one.system, one.prompt) != (self.source.system, self.source.prompt) for one in others):
            observer.warn(f"The run's sources have different templates; using those of {self.source.name}")
        if system is not None and not (self.stored.has_chats and self.merger.renderer.template):
            raise InputError("--system: this run has no chat template, so it has no place.\n  Leave it out.")
        self.system = system
        self._has_shortened = False
        self.usual: list[str] = [] if self.source.system else self.stored.state.systems  # the rows' own

    def typed(
        self,
        prompt: str | None,
        values: Mapping[str, str],
        answer: str | None = None,
        images: Sequence[str] = (),
        follows: bool = False,
    ) -> Row:
        """The prompt stands for the one column of the templates that `values` does not give.

        `follows` says that it is a later turn of a conversation.
        """
        if not self.stored.has_chats:
            if values:
                raise InputError("--set: this run was trained on raw text, and has no columns.\n  Leave it out.")
            if images:
                raise InputError("--image: this run was trained on raw text.\n  Leave it out.")
            return Document(_TYPED, prompt or "")
        if len(self.usual) > 1 and self.system is None:
            self.observer.warn("The training rows had system messages of their own; --system gives one")
            self.usual = []
        templates = {"system": self.source.system if self.system is None else None}
        templates["prompt"] = self.source.prompt or "{prompt}"
        names = list({loose(n): n for text in templates.values() for n in template.columns(text or "")}.values())
        names = [name for name in names if name in values or not name.startswith(template.LITERAL)] or names
        others = {name: parsed(value) for name, value in values.items() if loose(name) not in map(loose, names)}
        agent = self.stored.recipe.trainer.agent_options
        for name in () if agent and agent.environment else others:
            raise InputError(f"--set: the run's prompt has no column {name}.\n  It has {listing(names)}.")
        left = [name for name in names if loose(name) not in map(loose, values)]
        if fallback := self.source.fallback_prompt:  # the columns that it does without need not be given
            templates["fallback_prompt"] = fallback
            needed = template.columns(f"{templates['system'] or ''}{fallback}")
            left = [name for name in left if name in needed]
        if len(left) != (prompt is not None):
            if not names:
                raise InputError(f"The run's prompt is always {self.source.prompt!r}.\n  Give only --image.")
            fix = "Give each with --set NAME=VALUE, but for one, which the prompt may stand for."
            raise InputError(f"The run's prompt is made from the columns {listing(names)}.\n  {fix}")
        fields = {name: value for name in names for key, value in values.items() if loose(key) == loose(name)}
        fields |= dict.fromkeys(left, prompt or "") | ({} if answer is None else {_ANSWER: answer})
        fields = self._mapped(fields)
        templates["tools"] = self.source.tools if holds_tools(self.source.tools or "") else None
        templates["images"] = _IMAGES if images or self.stored.has_images else None
        if follows and not images:  # the template's image has been given
            templates["prompt"] = str(templates["prompt"]).replace(MARKER, "")
        columns = Columns.model_validate(templates | {"completion": None if answer is None else f"{{{_ANSWER}}}"})
        parser = RecordParser(columns, self.prompts if answer is None else Task.ANSWERS)
        return parser.parse(Record(_TYPED, 1, others | fields | ({_IMAGES: list(images)} if images else {})))

    def _mapped(self, fields: dict[str, str]) -> dict[str, str]:
        """A typed value may be as the data has it, or what data.map makes of that."""
        record = Record(_TYPED, 1, dict(fields))
        mappings = (self.source.map or {}).items()
        return ValueMapper({n: one for n, one in mappings if value_of(record, n) not in one.values()})(record).fields

    def in_file(self, source: Source) -> list[EncodedPrompt]:
        """Every row is read before any is answered, so that a bad one costs no time."""
        asked = []
        for record, row in self._rows(source):
            try:
                asked.append(EncodedPrompt(record, self.example(row)))
            except UnfitError as error:
                asked.append(EncodedPrompt(record, None, error.args[0]))
        if failed := [f"{one.record.source} ({one.error})" for one in asked if one.error]:
            self.observer.warn(f"{len(failed):,} of {len(asked):,} rows get no answer: {listing(failed, 3)}")
        examples = [one.example for one in asked if one.example]
        if self.stored.has_images and not any(example.image_ids for example in examples):
            self.observer.warn("None of these rows has an image, and the run's rows had. Check the column's name")
        self.watch_lengths(examples)
        return asked

    def _rows(self, source: Source) -> Iterator[tuple[Record, Row]]:
        if source.limit or source.weight != 1:
            raise InputError("--data: limit and weight have no effect here.\n  Remove them.")
        is_list = source.format == Format.AUTO and format_of(source.path) == Format.TEXT and not source.separator
        if is_list or source.format in (Format.LINES, Format.TEXT):
            if self.stored.scores:
                raise InputError("--data: a reward model scores answers.\n  Give rows with a prompt and an answer.")
            source = source.model_copy(update={"format": Format.LINES if is_list else source.format})
            for record in _records(source, frozenset()):
                yield record, self.typed(record.fields["text"].removesuffix("\n"), {})
            return
        ways = self._interpreters(source)
        for record in _records(source, frozenset().union(*(way.wanted for way in ways))):
            if not isinstance(row := _first_that_fits(ways, record), Document) and not self.stored.has_chats:
                fix = "Name the text to continue, as in --data '{path: ..., text: \"{prompt}\"}'."
                raise DataError(record.source, "is a conversation, and this run was trained on raw text", fix)
            yield record, row

    def _interpreters(self, source: Source) -> list[RecordParser]:
        """Rows may be bare prompts, or like those that the run was trained on."""
        whole = self.stored.completed(source).model_dump(include=set(Columns.model_fields))
        whole |= {} if self.system is None else {"system": None}
        if not self.stored.has_chats:
            return [RecordParser(Columns(**whole), Task.ANSWERS)]
        kept = (
            "system",
            "prompt",
            "fallback_prompt",
            "messages",
            "tools",
            "images",
            *["completion"] * self.stored.scores,
        )
        shown = {loose(name) for key in kept for name in template.columns(whole.get(key) or "")}
        mappings = {name: one for name, one in (whole["map"] or {}).items() if loose(name) in shown or not shown}
        bare = Columns(**{name: whole.get(name) for name in kept}, map=mappings or None)  # not the unused answers'
        ways = [RecordParser(bare, Task.ANSWERS if self.stored.scores else self.prompts)]
        if context := {name: whole[name] for name in ("history", "roles") if whole[name]}:  # bare prompts lack these
            ways.insert(0, RecordParser(Columns(**bare.model_dump() | context), ways[0].task))
        if (task := self.stored.recipe.trainer.task) in (Task.PAIRS, Task.SCORED_PAIRS):
            ways.insert(0, RecordParser(Columns(**whole), task))
        return ways

    def example(self, row: Row) -> Example:
        """Raises UnfitError for a row that is blank or too long."""
        merger = self.merger
        tokens = self.merger.tokens
        record = None
        if isinstance(row, Document) and not self.stored.scores:
            text = row.text if merger.options.special_tokens == "parse" else tokens.escape(row.text)
            ids = led_by(tokens.leading_ids, tokens.encode(text))
            sequences = [TokenSequence.of(ids, [0.0] * len(ids))] if row.text.strip() else []
        elif isinstance(merger, RewardMerger):
            if not isinstance(row, Preference | Conversation):
                raise DataError(row.source, "is raw text, which cannot be scored", "Give a prompt and an answer.")
            sides = map(self._with_system, row.sides if isinstance(row, Preference) else [row])
            sequences = [replace(merger, cap=None).sequence(side) for side in sides if has_prompt(side.messages[:-1])]
        else:
            if isinstance(row, Preference):
                row = PromptRow(row.source, row.prompt, True, None, None)
            assert isinstance(row, PromptRow)
            row = row._replace(prompt=self._shortened(self._with_system(row.prompt)))
            merged = replace(merger, cap=None).merge(row)
            sequences = [example.sequences[0] for example in merged.examples]
            record = PromptRecord.from_json(merged.note) if sequences else None
        if any(image_ids(one.ids) for one in sequences) and self.stored.recipe.trainer.agent_options:
            raise UnfitError("an agent cannot be given images", "Leave them out.")
        if not sequences:
            raise UnfitError("it is blank", "Give some text.")
        if self.context and (length := max(map(len, sequences))) + (not self.stored.scores) > self.context:
            raise UnfitError(f"it has {length:,} tokens, and the model's context is {self.context:,}", "Shorten it.")
        return Example(row.source, tuple(sequences), record)

    def _shortened(self, chat: Conversation) -> Conversation:
        """As the recipe's truncate_prompt says. Otherwise it stays whole."""
        if not has_prompt(chat.messages):
            return chat
        try:
            kept = self.trained.with_room(chat, chat.messages, self.stored.answer_room(self.trained.cap))
        except ImageError as error:
            raise DataError(chat.source, *error.args) from error
        if kept and kept is not chat.messages and not self._has_shortened:
            self._has_shortened = True
            self.observer.warn(f"Long prompts are shortened as in training, starting with {chat.source}")
        return chat._replace(messages=tuple(kept or chat.messages))

    def _with_system(self, chat: Conversation) -> Conversation:
        """The one that was asked for; else the row's own; else the one that every training row had."""
        has_own = bool(chat.messages) and chat.messages[0].role == "system"
        if self.system is None and (has_own or len(self.usual) != 1):
            return chat
        text = self.usual[0] if self.system is None else self.system
        return chat._replace(messages=(*[Message("system", (Part(text),))] * bool(text), *chat.messages[has_own:]))

    def one(self, row: Row) -> Example:
        try:
            example = self.example(row)
        except UnfitError as error:
            raise InputError(f"The prompt cannot be used: {error.args[0]}.\n  {error.args[1]}") from error
        self.watch_lengths([example])
        return example

    def watch_lengths(self, examples: list[Example]) -> None:
        cap = self.trained.cap
        if cap and (over := sum(max(map(len, example.sequences)) > cap for example in examples)):
            self.observer.warn(f"Prompts longer than the {cap:,} tokens that training allowed are given whole ({over})")


def _records(source: Source, wanted: frozenset[str]) -> Iterator[Record]:
    every = selected(source, read_all(find(source, True), Reading(source, wanted)))
    return (record for _, record, is_kept in every if is_kept)


def _first_that_fits(ways: list[RecordParser], record: Record) -> Row:
    for way in ways[:-1]:
        try:
            return way.parse(record)
        except DataError:
            continue
    return ways[-1].parse(record)
