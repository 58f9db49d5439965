"""This module turns prompts, typed or in a file, into the tokens that training would have made of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ftcli.build.agent import with_tools
from ftcli.build.tokenizer import merger_for
from ftcli.commands.model_source import Model
from ftcli.data.encode.merging import has_prompt
from ftcli.data.encode.preference_pairs import RewardMerger
from ftcli.data.encode.tokens import UnfitError, led_by
from ftcli.data.example import Example, PromptRecord, TokenSequence
from ftcli.data.formats.columns import parsed
from ftcli.data.formats.conversation import Conversation, Document, Message, Part, Preference, PromptRow, Row
from ftcli.data.formats.images import MARKER
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import ValueMapper, kept_records, value_of
from ftcli.data.images.file import ImageError
from ftcli.data.images.ids import image_ids
from ftcli.data.records import DataError, Record, loose
from ftcli.data.sources.reading import find
from ftcli.errors import InputError, listing
from ftcli.model.positions import context_length
from ftcli.observer import Observer
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Format, Overflow, Source, Task
from ftcli.recipe.shaping import holds_tools
from ftcli.rewards.toolbox import Description

TYPED = "the prompt"  # the source that messages name for it
TYPED_ANSWER = "typed answer"  # a column
_IMAGES = "--image"  # a column


class EncodedPrompt(NamedTuple):
    """This is one prompt, typed or of a file, with its tokens or the reason why it has none."""

    record: Record
    row: Row  # as it was read
    example: Example | None
    chat: Conversation | None = None  # that the tokens were made from, with its system message, and shortened
    error: str = ""  # why there are no tokens


class PromptEncoder:
    """This tokenises prompts with the column templates, system message and chat template of a model's recipe."""

    def __init__(
        self,
        model: Model,
        system: str | None,
        observer: Observer,
        tools: Description | None = None,
        for_rewards: bool = False,
    ) -> None:
        """`for_rewards` has a row's right answer read too, if it has one."""
        recipe = model.recipe
        self.for_rewards = for_rewards
        self.stored = model.stored
        self.observer = observer
        self.trained = model.merger  # with the length limit, and the way of shortening a prompt
        self.context = context_length(model.base.text_config)
        whole = recipe.preprocessing.model_copy(update={"global_max_sequence_length": None, "overflow": Overflow.DROP})
        merger = merger_for(whole, model.base, Task.SCORED_PAIRS if self.stored.scores else Task.PROMPTS, 1)
        self.merger = with_tools(merger, tools)
        self.task = Task.REWARDED if tools or for_rewards else Task.PROMPTS  # which keeps a row's columns
        self.source, *others = self.stored.chat_sources
        if any((other.system, other.prompt) != (self.source.system, self.source.prompt) for other in others):
            observer.warn(f"The run's sources have different templates; using those of {self.source.name}")
        if system is not None and not (self.stored.has_chats and self.merger.renderer.template):
            raise InputError(
                "--system: this model has no chat template, so it cannot take a system message.\n  Leave it out."
            )
        self.system = system
        self._has_shortened = False
        self._row_systems: list[str] = [] if self.source.system else self.stored.state.systems  # of the training rows

    def typed(
        self,
        prompt: str | None,
        values: Mapping[str, str],
        answer: str | None = None,
        images: Sequence[str] = (),
        follows: bool = False,
    ) -> Row:
        """Returns the row that the run's column templates make of a typed prompt.

        The prompt stands for the one column that `values` does not give. `follows` says that it is a later turn of a
        conversation.
        """
        if not self.stored.has_chats:
            if values:
                raise InputError("--set: this run was trained on raw text, and has no columns.\n  Leave it out.")
            if images:
                raise InputError("--image: this run was trained on raw text.\n  Leave it out.")
            return Document(TYPED, prompt or "")
        if len(self._row_systems) > 1 and self.system is None:
            self.observer.warn(
                "The training rows had varying system messages. Pass --system to give this prompt a system message"
            )
            self._row_systems = []
        templates = {
            "system": self.source.system if self.system is None else None,
            "prompt": self.source.prompt or "{prompt}",
        }
        agent = self.stored.recipe.trainer.agent_options
        fields = typed_fields(self.source, templates, prompt, values, takes_any=bool(agent and agent.takes_rows))
        if self.source.fallback_prompt:
            templates["fallback_prompt"] = self.source.fallback_prompt
        if holds_tools(self.source.tools or ""):
            templates["tools"] = self.source.tools
        if images or self.stored.has_images:
            templates["images"] = _IMAGES
        if images:
            fields[_IMAGES] = list(images)
        elif follows:  # the template's image has been given
            templates["prompt"] = str(templates["prompt"]).replace(MARKER, "")
        task = self.task
        if answer is not None:
            templates["completion"] = f"{{{TYPED_ANSWER}}}"
            fields[TYPED_ANSWER] = answer
            task = Task.ANSWERS
        return RecordParser(Columns.model_validate(templates), task).parse(Record(TYPED, 1, fields))

    def in_file(self, source: Source) -> list[EncodedPrompt]:
        """Reads and tokenises a whole file of prompts, so that a bad row shows before any time goes into answers."""
        prompts = []
        for record, row in self.rows(source):
            try:
                prompts.append(self._encoded(record, row))
            except UnfitError as error:
                prompts.append(EncodedPrompt(record, row, None, error=error.args[0]))
        failed = [f"{prompt.record.source} ({prompt.error})" for prompt in prompts if prompt.error]
        if failed:
            self.observer.warn(f"{len(failed):,} of {len(prompts):,} rows get no answer: {listing(failed, 3)}")
        examples = [prompt.example for prompt in prompts if prompt.example]
        if self.stored.has_images and not any(example.image_ids for example in examples):
            self.observer.warn("None of these rows has an image, and the run's rows had. Check the column's name")
        self._warn_of_length(examples)
        return prompts

    def rows(self, source: Source) -> Iterator[tuple[Record, Row]]:
        """Yields each record of a file of prompts, with the row that the column templates make of it."""
        lines = as_lines(source)
        if lines:
            if self.stored.scores:
                raise InputError("--data: a reward model scores answers.\n  Give rows with a prompt and an answer.")
            for record in kept_records(lines, find(lines, evaluation=True), wanted=frozenset()):
                yield record, self.typed(record.fields["text"].removesuffix("\n"), {})
            return
        parsers = self._parsers(source)
        wanted = frozenset[str]().union(*(parser.wanted for parser in parsers))
        for record in kept_records(source, find(source, evaluation=True), wanted):
            row = first_that_fits(parsers, record)
            if not isinstance(row, Document) and not self.stored.has_chats:
                fix = "Name the text to continue, as in --data '{path: ..., text: \"{prompt}\"}'."
                raise DataError(record.source, "is a conversation, and this run was trained on raw text", fix)
            yield record, row

    def _parsers(self, source: Source) -> list[RecordParser]:
        """Returns the parsers to try on a row, in order. It may be like the training rows, or be a bare prompt."""
        keys = self.stored.completed(source).model_dump(include=set(Columns.model_fields))
        if self.system is not None:
            keys["system"] = None
        if not self.stored.has_chats:
            return [RecordParser(Columns(**keys), Task.ANSWERS)]
        prompt_keys = ["system", "prompt", "fallback_prompt", "messages", "tools", "images"]
        task = self.task
        if self.stored.scores:
            prompt_keys.append("completion")
            task = Task.ANSWERS
        # The mappings of the answers' columns are left out, since those columns may be missing.
        used = {loose(name) for key in prompt_keys for name in template.columns(keys.get(key) or "")}
        mappings = {name: mapping for name, mapping in (keys["map"] or {}).items() if loose(name) in used or not used}
        bare = Columns(**{key: keys.get(key) for key in prompt_keys}, map=mappings or None)
        context = {key: keys[key] for key in ("history", "roles") if keys[key]}  # bare prompts lack these

        parsers = []
        if self.for_rewards:
            parsers.append(RecordParser(Columns(**keys), task))
        trained_task = self.stored.recipe.trainer.task
        if trained_task in (Task.PAIRS, Task.SCORED_PAIRS):
            parsers.append(RecordParser(Columns(**keys), trained_task))
        if context:
            parsers.append(RecordParser(Columns(**bare.model_dump() | context), task))
        return [*parsers, RecordParser(bare, task)]

    def _encoded(self, record: Record, row: Row) -> EncodedPrompt:
        """Tokenises a row. Raises UnfitError if it is blank or too long."""
        merger = self.merger
        tokens = self.merger.tokens
        note = chat = None
        if isinstance(row, Document) and not self.stored.scores:
            text = row.text
            if merger.options.special_tokens != "parse":
                text = tokens.escape(text)
            ids = led_by(tokens.leading_ids, tokens.encode(text))
            sequences = [TokenSequence.of(ids, [0.0] * len(ids))] if row.text.strip() else []
        elif isinstance(merger, RewardMerger):
            if not isinstance(row, Preference | Conversation):
                raise DataError(row.source, "is raw text, which cannot be scored", "Give a prompt and an answer.")
            sides = map(self.with_system, row.sides if isinstance(row, Preference) else [row])
            sequences = [replace(merger, cap=None).sequence(side) for side in sides if has_prompt(side.messages[:-1])]
        else:
            asked = PromptRow(row.source, row.prompt, True, None, record.fields) if isinstance(row, Preference) else row
            assert isinstance(asked, PromptRow)
            chat = self._shortened(self.with_system(asked.prompt))
            merged = replace(merger, cap=None).merge(asked._replace(prompt=chat))
            sequences = [example.sequences[0] for example in merged.examples]
            if sequences:
                note = PromptRecord.from_json(merged.note)
        if any(image_ids(sequence.ids) for sequence in sequences) and self.stored.recipe.trainer.agent_options:
            raise UnfitError("an agent cannot be given images", "Leave them out.")
        if not sequences:
            raise UnfitError("it is blank", "Give some text.")
        length = max(map(len, sequences))
        needed = length if self.stored.scores else length + 1  # an answer has at least one token
        if self.context and needed > self.context and not self.stored.is_served:
            raise UnfitError(f"it has {length:,} tokens, and the model's context is {self.context:,}", "Shorten it.")
        return EncodedPrompt(record, row, Example(row.source, tuple(sequences), note), chat)

    def _shortened(self, chat: Conversation) -> Conversation:
        """Returns the conversation shortened as the recipe's truncate_prompt says, or else whole."""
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

    def with_system(self, chat: Conversation) -> Conversation:
        """Returns the conversation with the system message of --system, or its own, or that of every training row."""
        messages = chat.messages
        has_system = bool(messages) and messages[0].role == "system"
        if self.system is not None:
            text = self.system
        elif not has_system and len(self._row_systems) == 1:
            text = self._row_systems[0]
        else:
            return chat
        if has_system:
            messages = messages[1:]
        if text:
            messages = (Message("system", (Part(text),)), *messages)
        return chat._replace(messages=messages)

    def checked(self, row: Row) -> EncodedPrompt:
        """Tokenises a typed row. Raises InputError if it cannot be used, and warns if it is longer than in training."""
        try:
            prompt = self._encoded(Record(TYPED, 1, {}), row)
        except UnfitError as error:
            raise InputError(f"The prompt cannot be used: {error.args[0]}.\n  {error.args[1]}") from error
        assert prompt.example is not None
        self._warn_of_length([prompt.example])
        return prompt

    def _warn_of_length(self, examples: list[Example]) -> None:
        cap = self.trained.cap
        if not cap or self.stored.is_served:
            return
        over = sum(max(map(len, example.sequences)) > cap for example in examples)
        if over:
            self.observer.warn(
                f"Prompts longer than the {cap:,} tokens that training allowed are not shortened ({over})"
            )


def typed_fields(
    source: Source,
    templates: Mapping[str, str | None],
    prompt: str | None,
    values: Mapping[str, str],
    takes_any: bool = False,
) -> dict[str, Any]:
    """Returns the columns of a typed prompt's record. Raises unless they are just those that the templates need.

    `takes_any` allows further columns, as an environment is reset from any.
    """
    distinct = {loose(name): name for text in templates.values() for name in template.columns(text or "")}
    names = list(distinct.values())
    names = [name for name in names if name in values or not name.startswith(template.LITERAL)] or names
    extra = {name: parsed(value) for name, value in values.items() if loose(name) not in map(loose, names)}
    if extra and not takes_any:
        raise InputError(f"--set: the run's prompt has no column {next(iter(extra))}.\n  It has {listing(names)}.")
    missing = [name for name in names if loose(name) not in map(loose, values)]
    if source.fallback_prompt:  # the columns that it does without need not be given
        others = [text or "" for key, text in templates.items() if key != "prompt"]
        needed = template.columns("".join([*others, source.fallback_prompt]))
        missing = [name for name in missing if name in needed]
    if len(missing) != int(prompt is not None):
        if not names:
            raise InputError(f"The run's prompt is always {source.prompt!r}.\n  Give only --image.")
        fix = "Give each column with --set NAME=VALUE. The PROMPT argument can fill one remaining column."
        raise InputError(f"The run's prompt is made from the columns {listing(names)}.\n  {fix}")
    fields = {name: value for name in names for key, value in values.items() if loose(key) == loose(name)}
    return extra | _mapped(source, fields | dict.fromkeys(missing, prompt or ""))


def _mapped(source: Source, fields: dict[str, str]) -> dict[str, str]:
    """Applies data.map to typed values. One that is already a result of the mapping stays as it is."""
    record = Record(TYPED, 1, dict(fields))
    mappings = {
        name: mapping for name, mapping in (source.map or {}).items() if value_of(record, name) not in mapping.values()
    }
    return ValueMapper(mappings)(record).fields


def as_lines(source: Source) -> Source | None:
    """Returns how to read a --data of plain prompts, or None if its rows have columns. It checks the source's keys."""
    if source.limit or source.weight != 1:
        raise InputError("--data: limit and weight have no effect here.\n  Remove them.")
    source = source.as_list()
    return source if source.format in (Format.LINES, Format.TEXT) else None


def first_that_fits(parsers: list[RecordParser], record: Record) -> Row:
    """Returns the row that the first parser to accept the record makes of it."""
    for parser in parsers[:-1]:
        try:
            return parser.parse(record)
        except DataError:
            continue
    return parsers[-1].parse(record)
