"""The keys by which a row is known to ask what another row asks. They keep evaluation rows out of training.

Each answer's prompt has two keys, and a match of either counts. The first hashes all of the prompt's text. The second
hashes only what the record gives to it, so it is the same under any template. Neither depends on case, white space,
Unicode form or a final stop.
"""

import hashlib
import json
import unicodedata
from collections.abc import Iterable, Sequence

from ftcli.data.cache.image_files import readable_digest
from ftcli.data.formats.conversation import Conversation, Document, Message, Preference, Row

KEYS_OF_A_PROMPT = 2
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_FINAL_STOPS = " .!?。"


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
        keys = hasher.keys if hasher.has_prompt else []
        if isinstance(row, Preference):
            hasher.add_turns([message for side in row.sides for message in side.messages[row.shared :]])
        else:
            hasher.add_texts([], [row.answer or "", json.dumps(row.columns, sort_keys=True, default=str)])
    # A row whose prompt is all a template's fixed words is known by the rest.
    return [[*(keys or hasher.keys[1:] * KEYS_OF_A_PROMPT), hasher.keys[1]]]


class _Hasher:
    """Hashes a conversation so far, in both ways."""

    def __init__(self) -> None:
        self._rendered = hashlib.blake2b(digest_size=8)
        self._given = hashlib.blake2b(digest_size=8)
        self.has_prompt = False  # the record has given something

    @property
    def keys(self) -> list[int]:
        return [int.from_bytes(self._rendered.digest()), int.from_bytes(self._given.digest())]

    def add_turns(self, messages: Sequence[Message]) -> list[int]:
        """Adds the messages, and returns the keys that stood before each answer."""
        keys = []
        for message in messages:
            if message.weight and self.has_prompt:
                keys += self.keys
            others = [json.dumps([call.name, call.arguments], sort_keys=True) for call in message.calls]
            others += map(readable_digest, message.images)
            texts = [part for part in message.parts if not part.image]
            given = [part.text for part in texts if not part.fixed]
            self.add_texts(["".join(part.text for part in texts), *others], [*given, *others])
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
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
        if words := " ".join(text.casefold().split()):
            pieces.append(f"{words.rstrip(_FINAL_STOPS) or words}\0")
    return "".join(pieces).encode(errors="replace")
