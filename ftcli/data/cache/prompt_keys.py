"""The keys by which a row is known to ask what another row asks. They keep evaluation rows out of training.

A key is a hash of what the record itself gives to the prompt of an answer. Copies have the same key even if they differ
in case, white space, Unicode form or a final stop, or are read under other templates or by another trainer.
"""

import hashlib
import json
import unicodedata

from ftcli.data.cache.image_files import readable_digest
from ftcli.data.formats.conversation import Conversation, Document, Message, Row

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"))
_FINAL_STOPS = " .!?。"


def prompt_keys(row: Row, windows: int) -> list[list[int]]:
    """Returns the keys of each of the row's Examples, with a key for each answer. Only a document has several."""
    if isinstance(row, Document):
        whole = _key(_plain(row.text))
        return [[whole ^ window] for window in range(windows)]
    if isinstance(row, Conversation):
        return [_keys_of_turns(row.messages)]
    return [[_key(b"".join(map(_given_by_record, row.prompt.messages)))]]


def _keys_of_turns(messages: tuple[Message, ...]) -> list[int]:
    keys = []
    context = hashlib.blake2b(digest_size=8)
    has_prompt = False
    for message in messages:
        if message.weight and has_prompt:
            keys.append(int.from_bytes(context.digest()))
        given = _given_by_record(message)
        context.update(given)
        has_prompt = has_prompt or bool(given)
    return keys or [int.from_bytes(context.digest())]  # with no prompt, a row is known by its answer


def _given_by_record(message: Message) -> bytes:
    text = "".join(part.text for part in message.parts if not part.fixed and not part.image)
    calls = [json.dumps([call.name, call.arguments], sort_keys=True).encode() for call in message.calls]
    images = [readable_digest(image).encode() for image in message.images]
    return b"".join(piece + b"\0" for piece in (_plain(text), *calls, *images) if piece)


def _plain(text: str) -> bytes:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
    words = " ".join(text.casefold().split())
    return (words.rstrip(_FINAL_STOPS) or words).encode()


def _key(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
