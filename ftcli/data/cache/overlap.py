"""Finds the rows of one split that ask what a row of another asks, and keeps evaluation rows out of training.

Rows are compared by keys. Each answer's prompt has two, and a match of either counts. The first hashes all of the
prompt's text. The second hashes only what the record gives to it, so it is the same under any template. Neither depends
on case, white space, Unicode form or a final stop.

Text that did not come through a recipe, such as a benchmark's, has no such keys. A Quotations finds it by its words.
"""

import hashlib
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftcli.data.cache.image_files import readable_digest
from ftcli.data.cache.store import Store
from ftcli.data.formats.conversation import Conversation, Document, HeadRow, Message, Preference, Row, conversations_in
from ftcli.data.sources.files import Found
from ftcli.errors import listing
from ftcli.recipe.data import Source

Mask = NDArray[np.bool_]
_FEWEST_FOR_A_COMMON_PROMPT = 8  # rows
KEYS_OF_A_PROMPT = 2
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_FINAL_STOPS = " .!?。"
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Myanmar, Khmer, kana and Han
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")
RUN = 4  # words
_QUOTED_SHARE = 0.7  # of an item's runs
_ENOUGH_RUNS = 200  # of a long item, which training may have cut into several rows


def prompt_keys(row: Row, windows: int) -> list[list[int]]:
    """Returns the keys of each of the row's Examples. Only a document has several, and each has its number in its keys.

    An Example has the keys of each of its answers' prompts, and then a key of the whole row.
    """
    if isinstance(row, Document):
        whole = _Hasher()
        whole.add_texts([row.text], [row.text])
        return [[whole.keys[0] ^ window] * (KEYS_OF_A_PROMPT + 1) for window in range(windows)]
    hasher = _Hasher()
    if isinstance(row, Conversation):
        keys = hasher.add_turns(row.messages)
    else:
        hasher.add_turns(row.prompt.messages)
        keys = []
        if hasher.has_prompt:
            keys = hasher.keys
        if isinstance(row, Preference):
            hasher.add_turns([message for side in row.sides for message in side.messages[row.shared :]])
        elif isinstance(row, HeadRow):
            hasher.add_texts([], [row.answer])
        else:
            hasher.add_texts([], [row.answer or "", json.dumps(row.columns, sort_keys=True, default=str)])
    given = conversations_in(row)[0].given
    if keys and given is not None:
        as_input = _Hasher()
        as_input.add_texts(given, given)
        keys[1] = as_input.keys[1]
    _, whole_row = hasher.keys
    if not keys:  # its prompt is all a template's fixed words, so it is known by the rest
        keys = [whole_row] * KEYS_OF_A_PROMPT
    return [[*keys, whole_row]]


def given_texts(message: Message) -> list[str]:
    """Returns what a record gives to a message, without a template's fixed words."""
    return [*(part.text for part in message.parts if not (part.image or part.fixed)), *_calls_and_images(message)]


def _calls_and_images(message: Message) -> list[str]:
    calls = [json.dumps([call.name, call.arguments], sort_keys=True) for call in message.calls]
    return [*calls, *map(readable_digest, message.images)]


class _Hasher:
    """Hashes a conversation so far, in both ways."""

    def __init__(self) -> None:
        self._rendered = hashlib.blake2b(digest_size=8)
        self._given = hashlib.blake2b(digest_size=8)
        self.has_prompt = False  # the record has given something

    @property
    def keys(self) -> list[int]:
        """Returns the hash of all the text so far, and the hash of only what the record has given."""
        return [int.from_bytes(self._rendered.digest()), int.from_bytes(self._given.digest())]

    def add_turns(self, messages: Sequence[Message]) -> list[int]:
        """Adds the messages, and returns the keys that stood before each answer."""
        keys = []
        for message in messages:
            if message.weight and self.has_prompt:
                keys += self.keys
            text = "".join(part.text for part in message.parts if not part.image)
            self.add_texts([text, *_calls_and_images(message)], given_texts(message))
        return keys

    def add_texts(self, rendered: list[str], given: list[str]) -> None:
        content = _plain(given)
        self._given.update(content)
        self._rendered.update(content if rendered == given else _plain(rendered))
        self.has_prompt = self.has_prompt or bool(content)


def _plain(texts: Iterable[str]) -> bytes:
    """Returns the texts without what does not count, each with an end so that 1, 11 is not 11, 1."""
    pieces = []
    for text in texts:
        words = " ".join(_folded(text).split())
        if words:
            pieces.append(f"{words.rstrip(_FINAL_STOPS) or words}\0")
    return "".join(pieces).encode(errors="replace")


def _folded(text: str) -> str:
    """Returns the text in one case and one Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
    return text.casefold()


def words_of(text: str) -> list[str]:
    """Returns a text's words, without case or punctuation. In a script without spaces, each letter is a word."""
    return _WORD.findall(_folded(text))


def runs_in(words: Sequence[str]) -> set[int]:
    """Returns a hash of each run of RUN words. The hashes hold only within this process."""
    return set(map(hash, zip(*(words[start:] for start in range(RUN)), strict=False)))


def without_common(items: Sequence[set[int]]) -> list[set[int]]:
    """Takes out the runs of words that over half of the items have. Those are a template's, and tell none apart."""
    if len(items) < _FEWEST_FOR_A_COMMON_PROMPT:
        return list(items)
    counts = Counter(run for runs in items for run in runs)
    common = {run for run, count in counts.items() if count > len(items) / 2}
    return [runs - common for runs in items]


class Quotations:
    """Finds the items that a text quotes, whatever stands around them: it has most of their runs of words."""

    def __init__(self, items: Sequence[set[int]]) -> None:
        """Indexes each item's runs of words. An item that has none is never found."""
        self._needed = [min(math.ceil(_QUOTED_SHARE * len(runs)), _ENOUGH_RUNS) for runs in items]
        self._items_with = defaultdict[int, list[int]](list)
        for number, runs in enumerate(items):
            for run in runs:
                self._items_with[run].append(number)

    def within(self, text: str) -> list[int]:
        """Returns the numbers of the items that the text quotes."""
        shared = Counter[int]()
        for run in runs_in(words_of(text)) & self._items_with.keys():
            shared.update(self._items_with[run])
        return [number for number, count in shared.items() if count >= self._needed[number]]


class Keys(NamedTuple):
    """Holds the keys of some rows as flat arrays; see `prompt_keys`."""

    values: NDArray[np.uint64]
    rows: NDArray[np.int64]  # the row that each belongs to
    from_end: NDArray[np.int64]  # 0 for the key of a whole row, and then 1, 2 and so on back through its prompts

    @classmethod
    def of(cls, store: Store, rows: NDArray[np.int64], numbers: NDArray[np.int64]) -> "Keys":
        """Returns the keys of these rows of a store. `numbers` are what the rows are called in the result."""
        counts = store.rows["keys"][rows].astype(np.int64)
        from_end = np.repeat(np.cumsum(counts), counts) - np.arange(counts.sum()) - 1
        places = np.repeat(store.starts["keys"][rows] + counts, counts) - from_end - 1
        return cls(store.keys[places], np.repeat(numbers, counts), from_end)

    @property
    def is_whole_row(self) -> Mask:
        return np.equal(self.from_end, 0)

    @property
    def is_last_prompt(self) -> Mask:
        return ~self.is_whole_row & (self.from_end <= KEYS_OF_A_PROMPT)

    def rows_shared_with(self, other: "Keys") -> NDArray[np.int64]:
        """Returns the rows that have a prompt of the other rows.

        One of the two rows must end with that prompt's answer, since chats that only open alike are different chats.
        A prompt that most rows on both sides have, such as "Write a poem", tells none apart. Those go by the whole row.
        """
        is_shared = np.isin(self.values, other.values[other.is_last_prompt])
        is_shared |= self.is_last_prompt & np.isin(self.values, other.values[~other.is_whole_row])
        is_shared &= ~self.is_whole_row
        if max(self.is_whole_row.sum(), other.is_whole_row.sum()) >= _FEWEST_FOR_A_COMMON_PROMPT:
            is_shared &= ~np.isin(self.values, list(self._common_prompts() & other._common_prompts()))
        is_shared |= self.is_whole_row & np.isin(self.values, other.values[other.is_whole_row])
        return self.rows[is_shared]

    def _common_prompts(self) -> set[np.uint64]:
        """Returns the keys of a last prompt that over half of the rows have."""
        common = set()
        for place in range(1, KEYS_OF_A_PROMPT + 1):
            values, counts = np.unique(self.values[self.from_end == place], return_counts=True)
            common |= set(values[counts > counts.sum() / 2])
        return common


def without_eval_files(found: dict[str, Found], sources: dict[str, Source]) -> dict[str, Found]:
    """Takes each file of data.eval out of a training folder or glob, with the rows that its `limit` leaves out.

    If the evaluation names a part of the file, as under `where`, the rest may be meant for training.
    """
    reserved = set()
    for key, source in sources.items():
        if key.startswith("data.eval") and not (source.where or source.first or source.sheet or source.field):
            reserved |= {(file.path.resolve(), file.rows) for file in found[key].files}
    changed = {}
    for key in found:
        if not key.startswith("data.train"):
            continue
        files = found[key].files
        taken = [file for file in files if (file.path.resolve(), file.rows) in reserved]
        if 0 < len(taken) < len(files):
            warning = f"{listing([file.name for file in taken], 3)} is in data.eval, so it is not trained on"
            kept = [file for file in files if file not in taken]
            changed[key] = replace(found[key], files=kept, warnings=[*found[key].warnings, warning])
    return found | changed
