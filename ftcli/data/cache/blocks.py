"""Parses and tokenises records into a block of the store. This is the work that runs on every core."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Context
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.cache.image_files import as_stored, listing_of, readable_digest, serialize_images
from ftcli.data.cache.overlap import prompt_keys
from ftcli.data.cache.store import ARRAYS, FAULTS_KEPT, ROW, Block, Summary
from ftcli.data.encode.merging import Merged, Merger
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import (
    Conversation,
    Document,
    LabelledText,
    Message,
    Preference,
    PromptRow,
    Query,
    Row,
    conversations_in,
)
from ftcli.data.formats.parse_record import RecordParser, unused_columns
from ftcli.data.formats.shaping import value_of
from ftcli.data.images.file import ImageFile
from ftcli.data.labels import LONGEST_LABEL
from ftcli.data.records import DataError, Record
from ftcli.recipe.shaping import comparable

BAD_ROW = "bad row"
OVER_LIMIT = "over the row limit"
FILTERED = "left out by where"
DUPLICATE = "duplicate"
EVALUATED = "same prompt as an eval row"
ON_PURPOSE = (OVER_LIMIT, FILTERED, DUPLICATE)  # the recipe asks for these drops, so they get no warning
MAX_ITEMS = 200_000  # in a RecordBatch, with those that are skipped

_IN_TABLE_ORDER = itemgetter(*ROW.names or ())  # turns a dict of a row's columns into a tuple


class Skipped(NamedTuple):
    """A record that is counted and not read."""

    line: int
    reason: str


Item = tuple[int, Record | Skipped]  # with its file's number
SortedBy = tuple[str | None, str | None]  # the columns of data.eval.group_by and stratify_by
Check = Callable[[Row, Merged], None]  # may raise a DataError, which makes it a bad row


@dataclass
class RecordBatch:
    """Gathers records until they are enough to tokenise together."""

    rows_left: int
    characters_left: int
    max_items: int = MAX_ITEMS
    items: list[Item] = field(default_factory=list)

    def add(self, item: Item) -> None:
        self.items.append(item)
        _, record = item
        if isinstance(record, Record):
            self.rows_left -= 1
            self.characters_left -= _characters(record.raw)

    @property
    def is_full(self) -> bool:
        return self.rows_left <= 0 or self.characters_left <= 0 or len(self.items) >= self.max_items


def _characters(value: Any) -> int:
    """Counts the characters in all the texts that a value holds."""
    if isinstance(value, dict):
        return sum(map(_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def rank(data: bytes) -> int:
    """Returns a 64-bit hash. Sorting by it gives an order that looks random, and is the same whatever the seed."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=16).digest()[:8])


@dataclass
class BlockMaker:
    """Parses and tokenises a list of records, in a worker process."""

    parser: RecordParser
    merger: Merger
    sorted_by: SortedBy
    check: Check | None = None

    def __call__(self, items: list[Item]) -> Block:
        """Returns the block for these records. A bad row is counted in its summary, and raises nothing."""
        builder = _BlockBuilder()
        for file, record in items:
            if isinstance(record, Skipped):
                builder.add(file, record.line, _Outcome(Merged(dropped=record.reason)))
                continue
            try:
                outcome = self._tokenise(record, builder)
            except DataError as error:
                outcome = _Outcome(Merged(dropped=BAD_ROW))
                builder.count_fault(error)
            builder.add(file, record.line, outcome)
            builder.image_files += record.images
        block = builder.finish()
        block.summary.unused = [name for name in block.summary.unused if name not in self.sorted_by]
        return block

    def _tokenise(self, record: Record, builder: "_BlockBuilder") -> "_Outcome":
        data_format = self.parser.data_format(record)
        try:
            row = self.parser.parse(record)
        finally:  # a bad row counts towards its format too
            builder.formats[data_format.name, unused_columns(data_format, record), data_format.warnings] += 1
        merged = self.merger.merge(row)
        if self.check:
            self.check(row, merged)
        group, stratum = (self._value_hash(record, name) for name in self.sorted_by)
        builder.mapped.update(self.parser.mapped.columns_in(record))
        images: list[ImageFile] = []
        if record.images and merged.examples:
            example, images = as_stored(merged.examples[0])
            merged = merged._replace(examples=[example])
        return _Outcome(merged, row, images, group, stratum)

    def _value_hash(self, record: Record, name: str | None) -> int:
        """Returns a hash of a record's value in a column, or 0 if that is blank or no column is named."""
        if not name:
            return 0
        value = comparable(value_of(self.parser.mapped(record), name) or "")
        if not isinstance(value, str):  # a number, so that 1.0 is 1
            value = str(value.normalize(Context(prec=100)))
        return rank(value.encode()) if value else 0


class _Outcome(NamedTuple):
    """What became of one record."""

    merged: Merged
    row: Row | None = None  # None if it was skipped, or is bad
    images: Sequence[ImageFile] = ()
    group: int = 0
    stratum: int = 0


class _BlockBuilder:
    """Gathers the outcomes of records into a block's arrays and its summary."""

    def __init__(self) -> None:
        self.formats = Counter[Any]()  # the records with each data format, unused columns and warnings
        self.mapped = Counter[str]()
        self.image_files: list[ImageFile] = []  # all that the records name, those of bad rows too
        self._summary = Summary()
        self._table: list[tuple[Any, ...]] = []
        self._sequences: list[TokenSequence] = []
        self._keys: list[int] = []
        self._notes = bytearray()
        self._columns = bytearray()
        self._image_notes = bytearray()

    def count_fault(self, error: DataError) -> None:
        self._summary.bad += 1
        if len(self._summary.faults) < FAULTS_KEPT:
            self._summary.faults.append((error.cause, error.fix))

    def add(self, file: int, line: int, outcome: _Outcome) -> None:
        """Adds a row to the table for each of a record's Examples, or a single row if the record was dropped."""
        merged = outcome.merged
        image_note = serialize_images(outcome.images)
        self._notes += merged.note
        self._image_notes += image_note
        of_record = {
            "file": file,
            "line": line,
            "dropped": self._summary.index(merged.dropped),
            "warning": self._summary.index(merged.warning),
            "truncated": merged.truncated,
            "length": merged.length,
            "lost": merged.lost,
            "group": outcome.group,
            "stratum": outcome.stratum,
            "note": len(merged.note),
            "images": len(outcome.images),
            "image_note": len(image_note),
            **_prompt_hashes(outcome.row),
        }
        examples: Sequence[Example] = [Example("", ())]
        keys_by_window: list[list[int]] = [[]]
        if outcome.row and merged.examples:
            examples = merged.examples
            keys_by_window = prompt_keys(outcome.row, len(examples))
            self._summarise(outcome.row)
        for window, (example, keys) in enumerate(zip(examples, keys_by_window, strict=True)):
            of_sequences = _serialize_columns(example)
            columns = of_record | _example_columns(example, of_sequences, outcome)
            columns |= {"window": window, "keys": len(keys), "columns": len(of_sequences)}
            self._columns += of_sequences
            if len(examples) > 1:  # each window of a document stands for itself
                columns["prompt"] = columns["digest"]
            columns.setdefault("subject", columns["prompt"])
            self._table.append(_IN_TABLE_ORDER(columns))
            self._keys += keys
            self._sequences += example.sequences

    def _summarise(self, row: Row) -> None:
        if isinstance(row, Document):
            return
        summary = self._summary
        summary.systems = list(dict.fromkeys([*summary.systems, _system(row)]))[:2]
        answer = _last_answer(row)
        if answer:  # cut to a length that still shows whether it is too long for a label
            summary.answers.append(answer[: LONGEST_LABEL + 1])

    def finish(self) -> Block:
        """Returns the block of all that was added."""
        summary = self._summary
        for (name, unused, warnings), count in self.formats.items():
            summary.shapes[name] = summary.shapes.get(name, 0) + count
            summary.unused += unused
            summary.warnings += warnings
        summary.mapped = dict(self.mapped)
        arrays = {
            "rows": np.array(self._table, ROW),
            "lengths": np.array(list(map(len, self._sequences)), ARRAYS["lengths"]),
            "keys": np.array(self._keys, ARRAYS["keys"]),
            "notes": np.frombuffer(bytes(self._notes), np.uint8),
            "columns": np.frombuffer(bytes(self._columns), np.uint8),
            "image_notes": np.frombuffer(bytes(self._image_notes), np.uint8),
            "image_files": np.frombuffer(listing_of(self.image_files), np.uint8),
        }
        for name in ("ids", "weights"):
            pieces = [getattr(sequence, name) for sequence in self._sequences]
            arrays[name] = np.concatenate([np.empty(0, ARRAYS[name]), *pieces])
        return Block(arrays, summary)


def _prompt_hashes(row: Row | None) -> dict[str, Any]:
    """Returns the table's hashes of a row's prompts; see ROW."""
    if row is None:
        opening = prompt = asked = 0
    elif isinstance(row, Document):
        opening = prompt = asked = rank(row.text.encode())
    elif isinstance(row, Conversation):
        opening = prompt_hash(row, row.context(0))
        prompt = prompt_hash(row, row.context(-1)) if len(row.messages) > 2 else opening
        asked = _given_text_hash(row)
    else:
        opening = prompt = prompt_hash(row.prompt, row.prompt.context(0))
        asked = _given_text_hash(row.prompt)
    return {"opening": opening, "prompt": prompt, "asked": asked}


def _serialize_columns(example: Example) -> bytes:
    """Returns the columns of each of the example's sequences as JSON, or nothing if they have none."""
    columns = [sequence.columns for sequence in example.sequences]
    return json.dumps(columns).encode() if any(columns) else b""


def _example_columns(example: Example, of_sequences: bytes, outcome: _Outcome) -> dict[str, Any]:
    """Returns the table's sizes and digests of one Example; see ROW. Only a preference or a query gets a subject."""
    row = outcome.row
    sequences = example.sequences
    lengths = [len(sequence) for sequence in sequences]
    columns: dict[str, Any] = {
        "sequences": len(lengths),
        "tokens": sum(lengths),
        "trained": sum(sequence.targets for sequence in sequences),
        "longest": max(lengths, default=0),
        "lead": lengths[0] - lengths[-1] if lengths else 0,
        "image_tokens": 0,
        "rating": 0.0,
    }
    contents = [sequence.ids.tobytes() + sequence.weights.tobytes() for sequence in sequences]
    if outcome.images:
        columns["image_tokens"] = sum(int((sequence.ids < 0).sum()) for sequence in sequences)
        contents += [image.digest.encode() for image in outcome.images]
    if isinstance(row, Preference):
        columns["rating"] = row.rating
        columns["subject"] = rank(b"".join(sorted(contents)))  # the same whichever side is chosen
        if row.rating:
            contents.append(b"%a" % row.rating)
    elif isinstance(row, PromptRow) and row.answer:
        contents.append(row.answer.encode())
    columns["digest"] = rank(b"".join([*contents, of_sequences]))
    if isinstance(row, Query):  # other rows may give the query further passages
        columns["subject"] = rank(b"".join(sorted(sequence.ids.tobytes() for sequence in sequences)))
    return columns


def _system(row: Row) -> str:
    first = conversations_in(row)[0].messages[0]
    if first.role == "system":
        return first.content
    return ""


def _last_answer(row: Row) -> str | None:
    if isinstance(row, PromptRow | LabelledText):
        return row.answer
    messages = conversations_in(row)[0].messages
    return next((message.content for message in reversed(messages) if message.weight), None)


def _given_text_hash(conversation: Conversation) -> int:
    """Hashes what the record itself gives to the first prompt, without a column template's fixed words.

    If that prompt has images, only they count, so that the questions about one image are held out together.
    """
    context = conversation.context(0)
    images = _image_digests(context)
    if images:
        return rank("".join(images).encode())
    texts = ("".join(part.text for part in message.parts if not part.fixed) for message in context)
    return rank("\0".join(filter(None, texts)).encode())


def prompt_hash(row: Conversation, context: Sequence[Message]) -> int:
    """Hashes a prompt exactly as it is written: these messages of the row, and the row's tools."""
    extras = [_calls_as_json(message) for message in context if message.calls]
    extras += [json.dumps(part) for part in (row.tools, row.template_args) if part]
    extras += _image_digests(context)
    return rank("\0".join([message.content for message in context] + extras).encode())


def _calls_as_json(message: Message) -> str:
    return json.dumps([(call.name, call.arguments) for call in message.calls])


def _image_digests(messages: Sequence[Message]) -> list[str]:
    return [readable_digest(image) for message in messages for image in message.images]
