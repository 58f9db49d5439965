"""Defines the recipe's `data` and `preprocessing` sections."""

import codecs
import json
import os
import re
from collections.abc import Collection, Iterator
from enum import StrEnum
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from ftcli.masking import without_secrets
from ftcli.recipe.document import Scalar
from ftcli.recipe.marks import Mark
from ftcli.recipe.shaping import Conditions, Mappings, Tools
from ftcli.recipe.values import HUB_ID, Count, PositiveCountOrShare, PublicText, Section, Text, absolute, short_form


class Format(StrEnum):
    """Names a file's format; auto goes by its extension."""

    AUTO = "auto"
    CSV = "csv"
    XLSX = "xlsx"
    JSON = "json"
    JSONL = "jsonl"
    PARQUET = "parquet"
    ARROW = "arrow"
    TEXT = "text"
    LINES = "lines"


class Task(StrEnum):
    """Names the kind of rows that a trainer needs."""

    ANSWERS = "answers"
    PAIRS = "pairs"
    SCORED_PAIRS = "scored pairs"  # for a reward model
    LABELLED = "labelled"
    PROMPTS = "prompts"
    REWARDED = "rewarded"  # prompts, with what a reward may need: the right answer and the other columns
    CLASSES = "classes"  # a text, with its label, labels or number
    RANKED = "ranked passages"  # a query with its passages, which are tokenised in pairs
    EMBEDDED = "embedded passages"  # the same rows, in which each text is tokenised alone


PASSAGE_TASKS = frozenset({Task.RANKED, Task.EMBEDDED})
HEAD_TASKS = PASSAGE_TASKS | {Task.CLASSES}  # their rows are plain texts, with no chat template
_CHAT_TASKS = frozenset(Task) - HEAD_TASKS


class Overflow(StrEnum):
    """Says what becomes of a row that is over the length limit."""

    TRUNCATE = "truncate"
    TRUNCATE_PROMPT = "truncate_prompt"
    DROP = "drop"
    ERROR = "error"


class KeepPrompt(StrEnum):
    """Says which part of a prompt stays when it is shortened."""

    START = "start"
    END = "end"
    BOTH = "both"


class TrainOn(StrEnum):
    """Says which tokens of a conversation are in the loss."""

    ANSWERS = "answers"
    LAST_ANSWER = "last_answer"
    EVERYTHING = "everything"


_FORMATS = {
    Format.CSV: ".csv .tsv",
    Format.XLSX: ".xlsx .xlsm",
    Format.JSON: ".json",
    Format.JSONL: ".jsonl .ndjson",
    Format.PARQUET: ".parquet .pq",
    Format.ARROW: ".arrow .feather",
    Format.TEXT: ".txt .md",
}


def format_of(name: str) -> Format | None:
    """Returns the format that a file name's extension stands for, ignoring .gz, .bz2 and .xz. None if it is unknown."""
    suffix = PurePath(re.sub(r"\.(gz|bz2|xz)$", "", name.lower())).suffix
    return next((kind for kind, suffixes in _FORMATS.items() if suffix in suffixes.split()), None)


def _location(value: Any) -> Any:
    """Makes a path absolute, and leaves a URL or a Hub id as it is.

    `owner/name` is a Hub id unless it looks like a file, or there is a folder named `owner`.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value or "://" in value:
        return value
    path = absolute(value)
    looks_like_hub_id = "/" in value and HUB_ID.fullmatch(value) and not format_of(value)
    if looks_like_hub_id and not os.path.exists(os.path.dirname(path)):
        return value
    return path


Location = Annotated[
    Text, BeforeValidator(_location), Field(json_schema_extra={"format": "path"}), Mark.PLACE, Mark.SECRET
]
# Ways to say where a row's text is. Keys of different ways do not go together.
WAYS = (("prompt", "fallback_prompt", "completion", "history"), ("messages",), ("text",))
FOR_CHATS = ("system", "tools", "images", "roles")  # the column keys that raw text has no use for
TEMPLATES = (
    *("system", "prompt", "fallback_prompt", "completion", "text", "chosen", "rejected"),
    *("second_text", "query", "positive", "negative", "passages"),
)
# The column keys that only some tasks read.
READ_BY: dict[str, Collection[Task]] = {
    **dict.fromkeys(("system", "history", "messages", "roles", "tools", "images"), _CHAT_TASKS),
    **dict.fromkeys(("prompt", "fallback_prompt"), _CHAT_TASKS | {Task.CLASSES}),
    **dict.fromkeys(("second_text", "label_separator"), (Task.CLASSES,)),
    **dict.fromkeys(("query", "positive", "negative", "passages"), PASSAGE_TASKS),
    "text": {Task.ANSWERS},
    "completion": {Task.ANSWERS, Task.LABELLED, Task.REWARDED},
    "chosen": {Task.PAIRS, Task.SCORED_PAIRS},
    "rejected": {Task.PAIRS, Task.SCORED_PAIRS},
    "label": {Task.LABELLED, *HEAD_TASKS},
    "margin": {Task.SCORED_PAIRS},
}


class Roles(Section):
    """Says what the rows' messages call each role. A name that is not listed keeps its usual meaning."""

    system: list[PublicText] = Field(default_factory=list)
    """The role names in the data that mean a system message."""
    user: list[PublicText] = Field(default_factory=list)
    """The role names in the data that mean the user. The user's messages are not trained on."""
    assistant: list[PublicText] = Field(default_factory=list)
    """The role names in the data that mean the assistant. The assistant's messages are the answers."""
    tool_call: list[PublicText] = Field(default_factory=list)
    """The role names in the data that mean a tool call by the assistant."""
    tool: list[PublicText] = Field(default_factory=list)
    """The role names in the data that mean a tool's result."""

    @model_validator(mode="after")
    def _each_name_once(self) -> "Roles":
        names = [name.lower() for listed in vars(self).values() for name in listed]
        if not names:
            raise ValueError("names no role. Write one, as in {user: [customer]}, or remove the key.")
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"lists {name} twice. Keep one.")
        return self

    def by_name(self) -> dict[str, str]:
        """Returns a mapping from each listed name, in lower case, to its role."""
        return {name.lower(): role for role, names in vars(self).items() for name in names}


class Columns(Section):
    """Says which of a row's columns hold its prompt, its answer and its other parts."""

    system: PublicText | None = None
    """A template for the system message. In a template, {name} is replaced by the row's value in the column name."""
    prompt: PublicText | None = None
    """A template for the user's message or the text to classify, such as "{text}". null finds the column by its
    name."""
    fallback_prompt: PublicText | None = None
    """A second prompt template. A row gets it instead of prompt if a column that only prompt uses is blank in that
    row."""
    completion: PublicText | None = None
    """A template for the answer to train on. For grpo, it is the correct answer that rewards compare with. null finds
    the column by its name."""
    history: PublicText | None = None
    """The column with the turns before the prompt, as [[question, answer], ...]. Their answers are trained on too."""
    messages: PublicText | None = None
    """The column that holds a list of messages. null looks for a column named messages or conversations."""
    roles: Roles | None = None
    """Maps the data's role names to the standard roles, as in {user: [customer], assistant: [agent]}."""
    tools: Tools | None = None
    """The column with each row's tool definitions, or a .json file of tools for all rows. null looks for a column named
    tools or functions."""
    images: PublicText | None = None
    """The column with a row's image or images, as paths, URLs or bytes. null looks for an image column if rows have
    <image> markers."""
    text: PublicText | None = None
    """A template for raw text. Every token of raw text is trained on, and no chat template is applied."""
    chosen: PublicText | None = None
    """For dpo and reward: a template for the better answer. null finds the column by its name."""
    rejected: PublicText | None = None
    """For dpo and reward: a template for the worse answer. null finds the column by its name."""
    label: PublicText | None = None
    """The column with the class (classify), the passages' relevance (rerank, embed), or good or bad (kto). null finds
    the column by its name."""
    label_separator: PublicText | None = None
    """For classify: the text that separates a row's labels, such as a comma. With null, a row has several labels only
    if its value is a list."""
    second_text: PublicText | None = None
    """For classify: a template for a second text, such as "{hypothesis}". The model classifies it and the prompt as a
    pair."""
    query: PublicText | None = None
    """For rerank and embed: a template for the query. null finds the column by its name."""
    positive: PublicText | None = None
    """For rerank and embed: a template for the passage that answers the query, such as "{pos}". The column may hold a
    list of passages."""
    negative: PublicText | None = None
    """For rerank and embed: a template for the passages that do not answer the query. null finds the columns by their
    names."""
    passages: PublicText | None = None
    """For rerank and embed: a template for passages whose relevance is in the label column. Use it instead of positive
    and negative."""
    margin: PublicText | None = None
    """For reward: the column that says by how much the chosen answer should outscore the rejected answer. null looks
    for a column named margin."""
    map: Mappings | None = None
    """Replaces values in columns, as in {label: {1: billing}}. A column can instead name a file that lists old and new
    values."""


class _Where(Section):
    path: Location
    """Where the data is: a file, a glob, a folder, a URL or a Hub data set."""
    format: Format = Format.AUTO
    """The file format. auto chooses by the extension. text makes one row of each file, and lines makes one row of each
    line."""
    encoding: PublicText | None = None
    """The text encoding, such as cp1251. null detects the encoding, and warns if it is not Unicode."""
    separator: Annotated[str, Field(min_length=1, max_length=1), Mark.PUBLIC] | None = None
    """For CSV: the character between cells. null detects a comma, semicolon, tab or vertical bar."""
    quoted: bool = True
    """For CSV: whether double quotes may enclose a cell. false reads quotes as ordinary text."""
    sheet: Text | None = None
    """For xlsx: the sheet to read. null finds the sheet that has the needed columns."""
    field: Text | None = None
    """For a JSON file that is one object: the key that holds the rows. null uses the object's only list of objects."""
    config: PublicText | None = None
    """For a Hub data set: the name of the configuration (subset) to read."""
    split: PublicText | None = None
    """For a Hub data set or a folder: the split to read. null reads train. Under data.eval, null reads validation, or
    test if there is no validation split."""
    revision: PublicText | None = None
    """For a Hub data set: the branch, tag or commit to read."""
    parser: Literal["ftcli", "datasets"] = "ftcli"
    """For a Hub data set in CSV or JSON: datasets lets the datasets library parse sliced splits and files that ftcli
    cannot read. That library may turn text such as 007 into 7."""
    first: Count | None = None
    """Read only this many rows from the start of the data. The keys where and limit then apply to these rows."""
    where: Conditions | None = None
    """Use only rows with these values, as in {reward: 1, language: [en, de], score: {min: 4}, tag: {not: spam}}."""
    match: Literal["loose", "exact"] = "loose"
    """How the where filter compares values. loose ignores case and Unicode form, and looks inside lists. exact compares
    the text as it is."""
    limit: Count | None = None
    """Use a random sample of at most this many rows, taken after the where filter. The sample is the same in every
    run."""
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    """How many times each row is used in an epoch. 2 uses every row twice. 0.5 uses half of the rows, and a different
    half in each epoch."""
    streaming: bool = False
    """For data.train: read and tokenise the rows during training instead of before it. weight then sets this source's
    share of the rows."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"{name} is not a text encoding. Use a name such as utf-8 or cp1252.") from None
        return name and codecs.lookup(name).name

    @field_validator("separator", mode="before")
    @classmethod
    def _tab(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value


class Source(Columns, _Where):
    """Names one file, folder, URL or Hub data set, and says how to read it."""

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.path)

    @property
    def name(self) -> str:
        """Returns a name to show for the source, without local folders or the secrets of a signed URL."""
        return Path(self.path).name if self.is_local else without_secrets(self.path)

    def as_list(self) -> "Source":
        """Returns the source for a list of prompts or passages, of which a plain text file has one on each line."""
        if self.format == Format.AUTO and format_of(self.path) == Format.TEXT and not self.separator:
            return self.model_copy(update={"format": Format.LINES})
        return self


class HeldOut(Section):
    """Says which rows are taken out of the training data to evaluate on."""

    hold_out: PositiveCountOrShare
    """How many rows to take out of data.train for evaluation: a count, or a fraction below 1."""
    limit: Count | None = None
    """Hold out at most this many rows."""
    group_by: PublicText | None = None
    """A column, such as task_id. Rows with the same value in it go either all to training or all to evaluation."""
    stratify_by: PublicText | None = None
    """A column, such as label. Each of its values is held out in proportion to its number of rows."""
    draw_from: Literal["all", "kept"] = "all"
    """Which rows can be held out. all chooses among every row. kept chooses after long rows are dropped, so the choice
    changes with the length limit and the templates."""


def _kind(value: Any) -> str:
    """Returns the tag of the form that data.eval is written in."""
    if isinstance(value, HeldOut) or (isinstance(value, dict) and "hold_out" in value):
        return "held out"
    return "several" if isinstance(value, list) else "one"


_One = Annotated[Source, Tag("one")]
_Several = Annotated[list[Annotated[Source, short_form("train", Path | Source)]], Field(min_length=1), Tag("several")]
_Train = Annotated[_One | _Several, Discriminator(lambda value: "several" if isinstance(value, list) else "one")]
_Eval = Annotated[_One | _Several | Annotated[HeldOut, Tag("held out")], Discriminator(_kind)]
_Written = Path | Source | list[Path | Source]


class _Sources(Section):
    train: Annotated[_Train, short_form("train", _Written)]
    """The training data: a path, a mapping with a path and options, or a list of such sources."""
    eval: Annotated[_Eval | None, short_form("eval", _Written | PositiveCountOrShare | HeldOut | None)] = None
    """The evaluation data, written like data.train. A count or a fraction instead holds out that many rows of
    data.train."""


class Data(Columns, _Sources):
    """Names the rows to train and evaluate on, and says how their columns are read."""

    shuffle: Literal["by_image"] | bool = True
    """Shuffle the rows in each epoch. by_image also keeps rows with the same image together, so that the image is
    computed once."""
    deduplicate: bool = False
    """Drop each training row that has the same tokens as an earlier row."""
    on_overlap: Literal["drop", "keep"] = "drop"
    """What to do with a training row that has the same prompt as an evaluation row. keep inflates the evaluation
    scores."""
    on_error: Literal["stop", "skip"] = "stop"
    """What to do with rows that cannot be used. stop lists the first few bad rows and exits. skip drops them and
    reports the count."""

    def sources(self, only: Literal["train", "eval"] | None = None) -> Iterator[tuple[str, Source]]:
        """Yields each source with its key, such as data.train or data.eval.1."""
        for name in [only] if only else ["train", "eval"]:
            key = f"data.{name}"
            value = getattr(self, name)
            if isinstance(value, list):
                yield from ((f"{key}.{index}", source) for index, source in enumerate(value))
            elif isinstance(value, Source):
                yield key, value

    @property
    def streams(self) -> bool:
        """Returns whether the training rows are streamed."""
        return any(source.streaming for _, source in self.sources("train"))

    def with_sources(self, new: dict[str, Source]) -> "Data":
        """Returns a copy in which the sources at the keys of `new` are replaced."""

        def replaced(key: str, value: Any) -> Any:
            if isinstance(value, list):
                return [new.get(f"{key}.{index}", source) for index, source in enumerate(value)]
            return new.get(key, value)

        return self.model_copy(update={name: replaced(f"data.{name}", vars(self)[name]) for name in ("train", "eval")})

    def inherited(self, source: Source) -> list[str]:
        """Returns the names of the column keys that `source` takes from this section.

        Those are the keys that it lacks, except any that do not go with the keys that it has.
        """
        given = {name for name in Columns.model_fields if getattr(source, name)}
        excluded = set(given)
        other_ways = [way for way in WAYS if given.isdisjoint(way)]
        if len(other_ways) < len(WAYS):  # the source has chosen where its text is
            excluded.update(*other_ways)
        if source.text:
            excluded.update(FOR_CHATS)
        if source.prompt:
            excluded.add("fallback_prompt")
        return [name for name in Columns.model_fields if getattr(self, name) and name not in excluded]

    def completed(self, source: Source) -> Source:
        """Returns the source with the column keys that it inherits from this section filled in."""
        return source.model_copy(update={name: getattr(self, name) for name in self.inherited(source)})


def _template_file(value: Any) -> Any:
    if value in ("auto", "none", "chatml_tools"):
        return str(value)
    if not str(value).endswith((".jinja", ".jinja2", ".j2")):
        raise ValueError("is not a template. Write auto, none, chatml_tools, or the path of a .jinja file.")
    return Path(absolute(value))


def _typed(value: Any) -> Any:
    """Converts the unquoted booleans and numbers among a chat template's arguments.

    Those arguments have no declared type, so this is the one place where a scalar's type is guessed.
    """
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, Scalar):
        return value
    word = {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(value.lower(), value.lower())
    if not value.quoted and re.fullmatch(r"true|false|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", word):
        return json.loads(word)
    return str(value)


ChatTemplate = Annotated[Literal["auto", "none", "chatml_tools"] | Path, BeforeValidator(_template_file), Mark.PLACE]


class Preprocessing(Section):
    """Sets the chat template, the length limit, and which tokens are trained."""

    global_max_sequence_length: Annotated[int, Field(ge=2)] | None = None
    """The length limit: the maximum number of tokens in a row's prompt, answer and stop token together. null uses the
    model's context length."""
    overflow: Overflow = Overflow.TRUNCATE
    """What to do with a row over the length limit. truncate cuts its end, truncate_prompt shortens its prompt, drop
    removes the row, and error stops the command."""
    keep_prompt: KeepPrompt = KeepPrompt.END
    """With overflow: truncate_prompt, the part of the prompt to keep. both keeps the start and the end, and cuts the
    middle."""
    split_documents: bool | None = None
    """For raw text over the length limit: true splits it into windows and trains on all of them, and false trains only
    on the first window. null splits it unless overflow is drop or error."""
    chat_template: ChatTemplate = "auto"
    """The chat template. auto uses the tokenizer's template, none joins the prompt and the answer as plain text, and
    chatml_tools is ChatML with tool calls. You can also give the path of a .jinja file."""
    chat_template_args: Annotated[dict[str, Any], BeforeValidator(_typed), Mark.PUBLIC] = Field(default_factory=dict)
    """Variables that are passed to the chat template, such as enable_thinking: false."""
    train_on: TrainOn = TrainOn.ANSWERS
    """Which tokens of a conversation are in the loss: every assistant answer, only the last answer, or every token."""
    ignore_message_keys: list[str] | Literal["all"] = Field(default_factory=list)
    """Fields of messages and tool calls to ignore. A field that neither ftcli nor the chat template uses is an error
    unless it is listed here. all ignores every such field."""
    special_tokens: Literal["auto", "text", "parse"] = "auto"
    """How to read a special token that is written out in the data, such as <eos>. text keeps it as ordinary text, and
    parse reads it as the token. auto means text if there is a chat template, and is an error otherwise."""
    new_special_tokens: list[PublicText] = Field(default_factory=list)
    """Special tokens to add to the tokenizer. Their embedding rows are trained and saved, even when you train an
    adapter."""
    max_image_pixels: Annotated[int, Field(ge=1024)] | None = None
    """Scale larger images down to about this many pixels, which limits their tokens. null uses the model's limit."""

    @property
    def replaces_template(self) -> bool:
        """Returns whether the recipe gives a chat template in place of the tokenizer's."""
        return self.chat_template not in ("auto", "none")

    def only_for_chats(self) -> list[str]:
        """Returns the names of the keys whose values have an effect on conversations and none on raw text."""
        given = {
            "overflow": self.overflow == Overflow.TRUNCATE_PROMPT,
            "chat_template": self.replaces_template,
            "chat_template_args": bool(self.chat_template_args),
            "train_on": self.train_on == TrainOn.LAST_ANSWER,
            "ignore_message_keys": self.ignore_message_keys not in ([], "all"),
        }
        return [name for name in given if given[name]]
