"""Tokens remembered word by word, which is several times faster than the tokenizer on ordinary text.

It is exact where the tokenizer itself starts afresh at every space between two words, as the byte-level ones do.
"""

import json
import re
from array import array
from itertools import product
from typing import Any

_BETWEEN_WORDS = re.compile(r" (?<=\S )(?=\S)")
_OTHER_SPACE = re.compile(r" (?!(?<=\S )\S)")
_WORDS = ("a", "Bc", "7", "1234", "é", "中", "ж", ".", "'s", "),", "-", "_", "<", ">", "🙂", "\u0301", "a\n\tb", "a  b")
_MOST, _LONGEST = 200_000, 48  # words, and characters in one


class _Remembered(dict[str, bytes]):
    """A word to the packed tokens of `before` and that word."""

    def __init__(self, backend: Any, before: str) -> None:
        self.backend = backend
        self.before = before

    def __missing__(self, word: str) -> bytes:
        self.backend.encode_special_tokens = False
        ids = array(
            "i", self.backend.encode_batch_fast([self.before + word], add_special_tokens=False)[0].ids
        ).tobytes()
        if len(self) > _MOST:
            self.clear()
        if len(word) <= _LONGEST:
            self[word] = ids
        return ids


class Words:
    """Encodes text by looking up each word that it has seen before."""

    def __init__(self, backend: Any) -> None:
        self._first = _Remembered(backend, "")
        self._later = _Remembered(backend, " ")

    def encode(self, text: str) -> "array[int]":
        first, *rest = _BETWEEN_WORDS.split(text) if _OTHER_SPACE.search(text) else text.split(" ")
        return array("i", self._first[first] + b"".join(map(self._later.__getitem__, rest)))


def goes_by_words(backend: Any) -> bool:
    """Whether nothing in a Rust tokenizer reaches across such a space: no added token, normaliser or pre-token."""
    added = backend.get_added_tokens_decoder().values()
    if backend.pre_tokenizer is None or any(token.rstrip or re.search(r"\S ", token.content) for token in added):
        return False
    normaliser = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {"normalizers": []}
    if any(step["type"] != "NFC" for step in normaliser.get("normalizers", [normaliser])):
        return False

    def split(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    pairs = product(_WORDS, repeat=2)
    return all(split(f"x {a} {b}") == split("x") + split(f" {a}") + split(f" {b}") for a, b in pairs)
