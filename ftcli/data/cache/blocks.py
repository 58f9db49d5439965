"""Records to a block of the store. This is the work that runs on every core."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Context
from typing import Any, NamedTuple

import numpy as np

from ftcli.data.cache.image_files import as_stored, listing_of, readable_digest, written
from ftcli.data.cache.overlap import prompt_keys
from ftcli.data.cache.store import ARRAYS, FAULTS_KEPT, ROW, Block, Summary
from ftcli.data.encode.merging import Merged, Merger
from ftcli.data.example import Example, TokenSequence
from ftcli.data.formats.conversation import (
    Conversation,
    Document,
    Message,
    Preference,
    PromptRow,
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
MOST_ITEMS = 200_000  # in a load, with those that are skipped


class Skipped(NamedTuple):
    """A record that is counted and not read."""

    line: int
    reason: str


Item = tuple[int, Record | Skipped]  # with its file's number
SortedBy = tuple[str | None, str | None]  # the columns of data.eval.group_by and stratify_by
Check = Callable[[Row, Merged], None]  # may raise a DataError, which makes it a bad row


@dataclass
class Load:
    """Items that are gathered until they are enough to tokenise together."""

    rows_left: int
    characters_left: int
    most_items: int = MOST_ITEMS
    items: list[Item] = field(default_factory=list)

    def add(self, item: Item) -> None:
        self.items.append(item)
        if isinstance(record := item[1], Record):
            self.rows_left -= 1
            self.characters_left -= _characters(record.raw)

    @property
    def is_full(self) -> bool:
        return self.rows_left <= 0 or self.characters_left <= 0 or len(self.items) >= self.most_items


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def rank(data: bytes) -> int:
    """An order that looks random and is the same in every run, whatever the seed."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=16).digest()[:8])


@dataclass
class BlockMaker:
    """Parses and tokenises a list of records, in a worker process."""

    parser: RecordParser
    merger: Merger
    sorted_by: SortedBy
    check: Check | None = None

    def __call__(self, items: list[Item]) -> Block:
        summary = Summary()
        formats = Counter[Any]()
        mapped = Counter[str]()
        rows: list[tuple[Any, ...]] = []
        sequences: list[TokenSequence] = []
        keys: list[int] = []
        notes = bytearray()
        image_notes = bytearray()
        for file, record in items:
            row = None
            group_and_stratum = [0, 0]
            if isinstance(record, Skipped):
                merged = Merged(dropped=record.reason)
            else:
                try:
                    data_format = self.parser.data_format(record)
                    try:
                        row = self.parser.parse(record)
                    finally:
                        formats[data_format.name, unused_columns(data_format, record), data_format.warnings] += 1
                    merged = self.merger.merge(row)
                    if self.check:
                        self.check(row, merged)
                    group_and_stratum = [self._value_hash(record, name) for name in self.sorted_by]
                    mapped.update(self.parser.mapped.columns_in(record))
                except DataError as error:
                    row, merged = None, Merged(dropped=BAD_ROW)
                    summary.faults = [*summary.faults, (error.cause, error.fix)][:FAULTS_KEPT]
                    summary.bad += 1
            if row and merged.examples and not isinstance(row, Document):
                summary.systems = list(dict.fromkeys([*summary.systems, _system(row)]))[:2]
                summary.answers += filter(None, [_last_answer(row)])
            images: list[ImageFile] = []
            if isinstance(record, Record) and record.images and merged.examples:
                stored, images = as_stored(merged.examples[0])
                merged = merged._replace(examples=[stored])
            notes += merged.note
            image_notes += written(images)
            keys_by_window = prompt_keys(row, len(merged.examples)) if row and merged.examples else [[]]
            described = zip(_rows(row, merged, images, group_and_stratum, summary), keys_by_window, strict=True)
            rows += ((file, record.line, *rest, len(window_keys)) for rest, window_keys in described)
            keys += (key for window_keys in keys_by_window for key in window_keys)
            sequences += (sequence for example in merged.examples for sequence in example.sequences)
        for (name, unused, warnings), count in formats.items():
            summary.shapes[name] = summary.shapes.get(name, 0) + count
            summary.unused += unused
            summary.warnings += warnings
        summary.mapped = dict(mapped)
        summary.unused = [name for name in summary.unused if name not in self.sorted_by]
        arrays = {"rows": np.array(rows, ROW), "lengths": np.array(list(map(len, sequences)), ARRAYS["lengths"])}
        arrays["keys"] = np.array(keys, ARRAYS["keys"])
        for name in ("ids", "weights"):
            arrays[name] = np.concatenate([np.empty(0, ARRAYS[name]), *(getattr(one, name) for one in sequences)])
        files = listing_of(image for _, record in items if isinstance(record, Record) for image in record.images)
        texts = {"notes": bytes(notes), "image_notes": bytes(image_notes), "image_files": files}
        return Block(arrays | {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}, summary)

    def _value_hash(self, record: Record, name: str | None) -> int:
        """0 for a blank value, or none."""
        value = comparable(value_of(self.parser.mapped(record), name) or "") if name else ""
        text = value if isinstance(value, str) else str(value.normalize(Context(prec=100)))
        return rank(text.encode()) if text else 0


def _rows(
    row: Row | None, merged: Merged, images: list[ImageFile], group_and_stratum: list[int], summary: Summary
) -> Iterator[tuple[Any, ...]]:
    opening = prompt = 0
    rating = row.rating if isinstance(row, Preference) else 0.0
    if isinstance(row, Preference | PromptRow):
        opening = prompt = prompt_hash(row.prompt, row.prompt.context(0))
    elif isinstance(row, Conversation):
        opening = prompt_hash(row, row.context(0))
        prompt = prompt_hash(row, row.context(-1)) if len(row.messages) > 2 else opening
    elif row:
        opening = prompt = rank(row.text.encode())
    asked = opening if row is None or isinstance(row, Document) else _own_text_hash(row)
    gold = (row.answer or "").encode() if isinstance(row, PromptRow) else b""
    fate = summary.index(merged.dropped), summary.index(merged.warning), merged.truncated, merged.length, merged.lost
    for window, example in enumerate(merged.examples or [Example("", ())]):
        lengths = [len(sequence) for sequence in example.sequences]
        sizes = len(lengths), sum(lengths), sum(s.targets for s in example.sequences), max(lengths, default=0)
        packed = [sequence.ids.tobytes() + sequence.weights.tobytes() for sequence in example.sequences]
        packed += [image.digest.encode() for image in images]
        digest = rank(b"".join(packed) + (b"%a" % rating if rating else b"") + gold)
        subject = prompt = digest if len(merged.examples) > 1 else prompt
        if isinstance(row, Preference):
            subject = rank(b"".join(sorted(packed)))
        lead = lengths[0] - lengths[-1] if lengths else 0
        hashes = opening, prompt, subject, asked, *group_and_stratum, digest
        image_tokens = sum(int((sequence.ids < 0).sum()) for sequence in example.sequences) if images else 0
        of_images = len(images), image_tokens, len(written(images))
        yield window, *fate, *sizes, *hashes, rating, lead, len(merged.note), *of_images


def _system(row: Row) -> str:
    first = conversations_in(row)[0].messages[0]
    return first.content if first.role == "system" else ""


def _last_answer(row: Row) -> str | None:
    """Cut to a length that still shows whether it is too long for a label."""
    if isinstance(row, PromptRow):
        text = row.answer
    else:
        messages = conversations_in(row)[0].messages
        text = next((message.content for message in reversed(messages) if message.weight), None)
    return text and text[: LONGEST_LABEL + 1]


def _own_text_hash(row: Conversation | Preference | PromptRow) -> int:
    """Of what the record itself gives to its first prompt. Questions about one image are held out together."""
    context = (row if isinstance(row, Conversation) else row.prompt).context(0)
    if images := _image_digests(context):
        return rank("".join(images).encode())
    texts = ("".join(part.text for part in message.parts if not part.fixed) for message in context)
    return rank("\0".join(filter(None, texts)).encode())


def prompt_hash(row: Conversation, context: Sequence[Message]) -> int:
    """Hashes a prompt exactly as it is written: these messages of the row, and the row's tools."""
    extras = [json.dumps([call[1:] for call in message.calls]) for message in context if message.calls]
    extras += [json.dumps(part) for part in (row.tools, row.template_args) if part]
    extras += _image_digests(context)
    return rank("\0".join([message.content for message in context] + extras).encode())


def _image_digests(messages: Sequence[Message]) -> list[str]:
    return [readable_digest(image) for message in messages for image in message.images]
