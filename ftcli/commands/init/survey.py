"""Looks at a data source's first rows, to find which trainer it suits and which columns hold what."""

import os
import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ftcli.data.formats.conversation import Conversation, PromptRow, conversations_in
from ftcli.data.formats.detect import ANSWERS, PROMPTS, RAW_TEXT, TARGETS, as_template, wanted_columns
from ftcli.data.formats.images import IMAGE_COLUMNS, listed_images
from ftcli.data.formats.messages import holds_messages
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.formats.shaping import kept_records
from ftcli.data.records import Binary, DataError, Record, loose
from ftcli.data.sources.files import Found
from ftcli.data.sources.reading import find
from ftcli.errors import InputError, did_you_mean, listing
from ftcli.recipe import template
from ftcli.recipe.data import Columns, Source, Task

Ask = Callable[[str, dict[str, str]], str]  # from a question, and the columns with a sample of each, to an answer
TASKS = {
    "sft": Task.ANSWERS,
    "dpo": Task.PAIRS,
    "kto": Task.LABELLED,
    "reward": Task.SCORED_PAIRS,
    "gkd": Task.ANSWERS,
    "grpo": Task.REWARDED,
    "classify": Task.CLASSES,
    "rerank": Task.RANKED,
    "embed": Task.EMBEDDED,
}
_PAIR = ("prompt", "chosen", "rejected")
_NEEDED = {"dpo": _PAIR, "reward": _PAIR, "kto": ("prompt", "completion", "label")}
_NEEDED_BY_HEADS = {"classify": ("prompt", "label"), "rerank": ("query", "positive"), "embed": ("query", "positive")}
_MEANINGS = {
    "prompt": "what the model is asked",
    "completion": "the answer",
    "chosen": "the better answer",
    "rejected": "the worse answer",
    "label": "the label",
    "query": "the query",
    "positive": "the passage that answers it",
}
_NAMES_A_COLUMN = ("messages", "history", "label", "images")
_ANSWER_NAMES = (*TARGETS, "ref", "reference", "human_reference")
_ID_COLUMN = re.compile(r"(\w+_)?(id|idx|index)|unnamed_\d+")
_LONGEST_CLASS = 40  # characters, on average
_IMAGE_FILE = re.compile(r"(?i).*\.(png|jpe?g|webp|gif|bmp|tiff?|avif)")
_LOOKED_AT = 100  # rows
_KEPT = 2000  # rows
_COUNTED = 100_000  # rows


@dataclass(frozen=True)
class Survey:
    """A survey holds the first records of a source, and about how many the source has."""

    source: Source
    found: Found
    records: list[Record]  # the first good ones
    count: int  # of all, up to a limit
    faults: list[DataError]

    @property
    def samples(self) -> dict[str, str]:
        """Returns the first value of each column that has anything in it."""
        cells = ((name, value) for record in reversed(self.records) for name, value in record.fields.items())
        return {name: str(value) for name, value in cells if loose(name) and value is not None and str(value).strip()}

    @property
    def chat_columns(self) -> list[str]:
        """Returns the columns that hold a conversation in the first record."""
        return [name for name, value in self.records[0].fields.items() if holds_messages(value)]

    def data_format(self, columns: dict[str, str], task: Task) -> str | None:
        """Returns the name of the data format of most rows, or None if these column keys cannot read most."""
        parser = parser_for(columns, task)
        formats = Counter[str | None]()
        for record in self.records[:_LOOKED_AT]:
            try:
                parser.parse(record)
                formats[parser.data_format(record).name] += 1
            except DataError:
                formats[None] += 1
        return formats.most_common(1)[0][0]

    def has_images(self, columns: dict[str, str], task: Task) -> bool:
        """Returns whether the rows have images, in a column or in messages."""
        self.data_format(columns, task)  # parsing a record finds its images
        return any(record.images for record in self.records)

    def has_tools(self, columns: dict[str, str], task: Task) -> bool:
        """Returns whether any of the first rows lists tools or calls a tool."""
        parser = parser_for(columns, task)
        chats: list[Conversation] = []
        for record in self.records:
            with suppress(DataError):
                chats += conversations_in(parser.parse(record))
        return any(chat.tools or any(message.calls for message in chat.messages) for chat in chats)

    def right_answers(self, columns: dict[str, str]) -> list[str]:
        """Returns the right answers that a reward would be given for the first few rows."""
        parser = parser_for(columns, Task.REWARDED)
        rows = (parser.parse(record) for record in self.records[:20])
        return [row.answer for row in rows if isinstance(row, PromptRow) and row.answer]


def parser_for(columns: dict[str, Any], task: Task) -> RecordParser:
    """Returns the parser that a recipe with these column keys would use."""
    return RecordParser(Columns.model_validate(columns), task)


def survey_source(source: Source, given: dict[str, str], evaluation: bool = False) -> Survey:
    """Reads the start of a source, and counts its rows. `given` has the column keys that flags have set."""
    named = {loose(name) for text in given.values() for name in template.columns(text) or [text]}
    wanted = frozenset(named).union(TARGETS, *(wanted_columns(Columns(), task) for task in Task))
    found = find(source, evaluation)
    records = list[Record]()
    faults = list[DataError]()
    count = 0
    kept = kept_records(source, found, wanted)
    for count, record in enumerate(islice(kept, _COUNTED), 1):
        try:
            if count <= _KEPT and record.fields:
                records.append(record)
        except DataError as error:
            faults.append(error)
    if faults and not records:
        raise faults[0]
    if not records:
        raise DataError(source.name, "has no columns", "Give another file.")
    return Survey(source, found, records, count, faults)


def as_key(name: str, value: str, survey: Survey) -> str:
    """Returns the value of the column key `name`, from what the user gave: a template, or a column's name.

    Raises if the rows have no such column.
    """
    matches = [column for column in survey.samples if loose(column) == loose(value)]
    if name in ("system", "tools") or (template.columns(value) and name not in _NAMES_A_COLUMN):
        return value
    if not matches:
        fix = did_you_mean(value, survey.samples) or f"It has {listing(list(survey.samples), 20)}."
        raise InputError(f"--{name.replace('_', '-')}: {survey.source.name} has no column {value}.\n  {fix}")
    column = value if value in matches else matches[0]
    if name in _NAMES_A_COLUMN:
        return column
    return str(as_template(column))


def choose_trainer(survey: Survey, columns: dict[str, str]) -> str:
    """Returns the trainer that suits the rows: dpo for pairs, kto for labelled answers, and otherwise sft."""
    if columns.keys() & {"chosen", "rejected"}:
        return "dpo"
    if "label" in columns:
        return "kto"
    if columns.keys() & {"completion", "text"}:
        return "sft"
    for trainer in ("dpo", "kto"):
        if survey.data_format(columns, TASKS[trainer]):
            return trainer
    if _lacks_only_a_prompt(survey, columns, Task.PAIRS):
        return "dpo"
    return "sft"


def _lacks_only_a_prompt(survey: Survey, columns: dict[str, str], task: Task) -> bool:
    return not columns.keys() & {"prompt", "messages"} and bool(survey.data_format(columns | {"prompt": "?"}, task))


def choose_columns(
    survey: Survey, trainer: str, columns: dict[str, str], ask: Ask | None, warn: Callable[[str], None]
) -> dict[str, str]:
    """Returns `columns` with the column keys that the rows still need.

    It guesses only where one of two columns is plainly the answer, and warns of that. Otherwise it asks the user, or
    raises if it cannot.
    """
    task = TASKS[trainer]
    data_format = survey.data_format(columns, task)
    # The rows can be read, but another column may be the answer.
    is_doubtful_text = data_format == RAW_TEXT and len(survey.samples) > 1 and "text" not in columns
    is_doubtful_prompt = data_format == "prompts" and len(survey.samples) == 2
    if data_format and not (is_doubtful_text or is_doubtful_prompt):
        return columns
    if trainer == "gkd" and not data_format and survey.data_format(columns, Task.PROMPTS):
        return columns

    needed = (_NEEDED | _NEEDED_BY_HEADS).get(trainer, ("prompt", "completion"))
    missing = [key for key in needed if key not in columns]
    if trainer in _NEEDED and _lacks_only_a_prompt(survey, columns, task):
        missing = ["prompt"]
    if missing in (["prompt", "completion"], ["prompt", "label"]):
        guess = _guess_prompt_and_answer(survey, columns.get("images"))
        if guess:
            prompt, answer = guess
            warn(_guess_warning(survey.records[0], prompt, answer, missing[1]))
            return columns | {"prompt": str(as_template(prompt)), missing[1]: as_key(missing[1], answer, survey)}
    if data_format == "prompts" or columns.keys() & {"text", "messages", "passages"} or not missing:
        return columns  # checking the recipe says what is wrong, if anything is
    if ask is None:
        raise _unknown_columns(survey, missing, task)
    answered = {key: as_key(key, ask(f"Which column is {_MEANINGS[key]}?", survey.samples), survey) for key in missing}
    return columns | answered


def _unknown_columns(survey: Survey, missing: list[str], task: Task) -> InputError:
    """Returns the error that names the flags which would set the `missing` keys."""
    flags = " ".join(f"--{key} COLUMN" for key in missing)
    if task == Task.ANSWERS:
        flags += ", or --text COLUMN for raw text"
    if task == Task.CLASSES:
        flags += ", and for pairs --second-text COLUMN"
    if survey.chat_columns:
        flags = f"--messages {shlex.quote(survey.chat_columns[0])}, which holds a conversation; or {flags}"
    cause = f"{survey.source.name}: cannot tell what its columns are for ({listing(list(survey.samples), 20)})."
    return InputError(f"{cause}\n  Give {flags}.")


def _guess_warning(record: Record, prompt: str, answer: str, key: str) -> str:
    shown = [textwrap.shorten(str(record.fields.get(name)), 70, placeholder=" ...") for name in (prompt, answer)]
    guess = f"Guessed that {prompt} is the prompt and {answer} the answer."
    row = f"  In {record.source}, the prompt is: {shown[0]}\n  and the answer: {shown[1]}"
    return f"{guess}\n{row}\n  If not, give --prompt and --{key}."


def _guess_prompt_and_answer(survey: Survey, images: str | None) -> tuple[str, str] | None:
    """Returns the prompt's column and the answer's, if there are two besides ids and images, and it is plain which.

    The answer is the column that is named as such, or that is short and has far fewer distinct values.
    """
    names = [name for name in survey.samples if name != images and not _ID_COLUMN.fullmatch(loose(name))]
    if len(names) != 2 or survey.chat_columns:
        return None
    cells = {name: [str(record.fields.get(name)) for record in survey.records] for name in names}
    distinct = {name: len(set(cells[name])) for name in names}
    size = {name: sum(map(len, cells[name])) for name in names}
    for prompt, answer in (names, names[::-1]):
        is_named = loose(answer) in _ANSWER_NAMES and loose(prompt) not in _ANSWER_NAMES
        # Beside a column named text, such a column may only say where the text is from.
        is_class = 1 < distinct[answer] <= distinct[prompt] / 5 and loose(prompt) != "text"
        is_short = size[answer] <= min(size[prompt], _LONGEST_CLASS * len(survey.records))
        is_reversed = loose(answer) in PROMPTS or loose(prompt) in (*ANSWERS, *_ANSWER_NAMES)
        if is_named or (is_class and is_short and not is_reversed):
            return prompt, answer
    return None


def images_column(records: Sequence[Record]) -> str | None:
    """Returns the first column that holds images, or names image files that exist.

    A column of URLs counts only if it is called images or image.
    """
    for record in records[:_LOOKED_AT]:
        for name in filter(loose, record.fields):
            values = listed_images(record, name)
            if values and all(_is_image(value, record, loose(name) in IMAGE_COLUMNS) for value in values):
                return name
    return None


def repeats_images(records: Sequence[Record]) -> bool:
    """Returns whether several of the records that have been parsed begin with the same image."""
    firsts = [record.images[0].path for record in records if record.images]
    return len(set(firsts)) < len(firsts)


def _is_image(value: Any, record: Record, is_named_so: bool) -> bool:
    """Returns whether a cell is an image. Less evidence is needed if its column `is_named_so`."""
    if isinstance(value, dict):
        has_image_keys = value.keys() <= {"bytes", "path", "url"}
        return has_image_keys and any(_is_image(inner, record, is_named_so) for inner in value.values())
    if isinstance(value, Binary):
        return is_named_so or value.contents.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8"))
    if not isinstance(value, str):
        return False
    if value.startswith("data:image/") or (is_named_so and value.startswith(("http://", "https://"))):
        return True
    folder = record.path.parent if record.path else ""
    return bool(_IMAGE_FILE.fullmatch(value)) and (is_named_so or os.path.isfile(os.path.join(folder, value)))
