"""Text to token ids, with the two things that a plain `encode` cannot do.

Continuing: `Answer: ` + `yes` tokenises as a whole to `Answer`, `:`, ` yes`, but at inference the model is given the
prompt's own tokens, which end in a lone space. So the prompt keeps its tokens and the answer follows them.

Shielding: a special token spelt out in a user's text must stay text. A mark inside its spelling carries it through
the chat template, and is removed here.

A tokenizer never merges across an added token. So text is cut before the template's markers and the pieces' tokens are
remembered: a system prompt or an earlier turn is tokenised once.

Words are remembered too, which is several times faster than the tokenizer on ordinary text. That is exact where the
tokenizer itself starts afresh at every space between two words, as the byte-level ones do.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import groupby, product
from operator import add
from typing import Any, TypeAlias

Ids: TypeAlias = "array[int]"  # packed, so that joining and comparing them takes no time
MARK = "\ufdd0"  # a Unicode noncharacter, reserved for a program's internal use
_ANCHORS = ("\n", "0", "=", "a")
_REMEMBERED = 1 << 20  # characters
_AT_ONCE = 1 << 16  # characters of a document; a tokenizer needs hundreds of bytes for each
# Where to cut a document, best first: between words, between lines, after a sentence in a script without spaces.
_BREAKS = [re.compile(p) for p in (r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)", r"(?<=\n)(?=\S)", r"(?<=[.,\u3002\uff0c])(?=\w)")]
_BETWEEN_WORDS = re.compile(r" (?<=\S )(?=\S)")
_OTHER_SPACE = re.compile(r" (?!(?<=\S )\S)")
_WORDS = ("a", "Bc", "7", "1234", "é", "中", "ж", ".", "'s", "),", "-", "_", "<", ">", "🙂", "\u0301", "a\n\tb", "a  b")
_MOST, _LONGEST = 200_000, 48  # words, and characters in one


class UnfitError(Exception):
    """A conversation cannot be turned into tokens faithfully. The arguments are the cause and the fix."""


class Tokens:
    """A tokenizer, with ftcli's ways of encoding and decoding."""

    def __init__(self, tokenizer: Any, for_data: Collection[str] = ()) -> None:
        """`for_data` are special tokens that were added for the data to spell out, so they are never shielded."""
        self.tokenizer = tokenizer
        self.size = len(tokenizer)
        self.added: dict[int, Any] = dict(tokenizer.added_tokens_decoder)
        self.special_ids = {i for i, token in self.added.items() if token.special} | set(tokenizer.all_special_ids)
        spellings = set(tokenizer.convert_ids_to_tokens(list(self.special_ids)))
        self.special = re.compile(f"({_either(spellings)})")
        self.reserved = re.compile(_either(spellings - set(for_data)))
        self._first_character = re.compile(f"(?={self.reserved.pattern})(.)", re.DOTALL)
        self._backend: Any = None
        self._words: Words | None = None
        self._cuts = re.compile("(?!)")
        self._known: dict[str, Ids] = {}
        self._held = 0

    def speed_up(self, marker_ids: Collection[int], sample: str) -> None:
        """Calls the Rust tokenizer directly, and cuts at the markers, unless that changes the tokens of `sample`."""
        expected = self._plain(sample)
        spellings = [token.content for token in self.added.values()]
        markers = [self.added[i] for i in marker_ids if i in self.added]
        clean = [token.content for token in markers if not (token.lstrip or token.single_word or token.normalized)]
        clean = [marker for marker in clean if not any(marker in spelling[1:] for spelling in spellings)]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)  # `_plain` has turned its truncation off
        for self._backend, cuts in ((backend, clean), (backend, []), (None, [])):
            self._cuts = re.compile(f"({_either(cuts)})")
            self._known = {}
            if self.encode(sample) == expected:
                break
        if self._backend is not None and goes_by_words(self._backend):
            self._words = Words(self._backend)

    def digest(self) -> str:
        """Of everything in the tokenizer that decides a text's tokens."""
        tokenizer = self.tokenizer
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        tokenizer.encode("a")  # puts the settings that transformers changes from call to call in one state
        if backend is not None:
            contents = backend.to_str()
        else:
            options = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
            contents = repr((sorted(tokenizer.get_vocab().items()), vars(tokenizer).get("bpe_ranks"), options))
        settings = (
            type(tokenizer).__name__,
            tokenizer.special_tokens_map,
            sorted(self.special_ids),
            self.reserved.pattern,
        )
        return hashlib.sha256(f"{settings}{contents}".encode()).hexdigest()

    def shield(self, text: str) -> str:
        return self._first_character.sub(rf"\1{MARK}", text)

    def spelling(self, token_id: int) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(token_id))

    def decode(self, ids: Sequence[int]) -> str:
        """A run of an image's tokens is shown by its length."""
        if min(ids, default=0) < 0:
            runs = (list(run) for _, run in groupby(ids, lambda token: min(token, 0)))
            return "".join(f"[{len(run):,} image tokens]" if run[0] < 0 else self.decode(run) for run in runs)
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def decode_after(self, last: int, ids: list[int]) -> str:
        """Some tokenizers drop the space that a text begins with."""
        return self.decode([last, *ids])[len(self.decode([last])) :]

    @cached_property
    def leading_ids(self) -> Ids:
        """What the tokenizer puts before plain text: BOS, or nothing."""
        bare = self._plain("a")
        whole = array("i", self.tokenizer.encode("a"))
        return whole[: whole.index(bare[0]) if bare and bare[0] in whole else 0]

    @cached_property
    def longest_token(self) -> int:
        """Gives the most characters that a token stands for."""
        return max(map(len, self.tokenizer.get_vocab()))

    def plain_markers(self, text: str) -> list[str]:
        """What looks like a special token in `text`, and is not one."""
        spellings = {token.content.strip() for token in self.added.values()}
        return [word for word in dict.fromkeys(re.findall(r"<\|\w+\|>", text)) if word not in spellings]

    def encode(self, text: str) -> Ids:
        ids = array("i")
        if self._held > _REMEMBERED:
            self._known = {}
            self._held = 0
        first, *rest = self._cuts.split(text)
        for piece in (first, *map(add, rest[::2], rest[1::2])):
            if piece not in self._known:
                self._known[piece] = self._encode(piece)
                self._held += len(piece)
            ids += self._known[piece]
        return ids

    def encode_document(self, text: str) -> Ids:
        """A long text is cut between words or lines, where tokenizers seldom or never merge."""
        ids = array("i")
        start = 0
        while start < len(text):
            cut = next(filter(None, (at.search(text, start + _AT_ONCE, start + 2 * _AT_ONCE) for at in _BREAKS)), None)
            cut = cut or _BREAKS[0].search(text, start + _AT_ONCE)
            piece = text[start : cut.start() if cut else len(text)]
            ids += self._following(piece) if start else self._encode(piece)
            start += len(piece)
        return ids

    def _encode(self, text: str) -> Ids:
        if MARK not in text:
            return self._plain(text)
        pieces = self.special.split(text)  # the real special tokens are at the odd indices
        ids = self._plain(pieces[0].replace(MARK, ""), as_text=True)
        for special, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            if MARK in piece:
                ids += self._plain(special) + self._continuation(piece.replace(MARK, ""))
            else:
                ids += self._plain(special + piece)
        return ids

    def encode_pair(self, prompt: str, answer: str) -> tuple[Ids, Ids]:
        """The prompt's own tokens, and the tokens that continue them into the answer."""
        prompt_ids = self.encode(prompt)
        whole = self.encode(prompt + answer)
        if whole[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, whole[len(prompt_ids) :]
        answer_ids = self._following(answer)
        if self.decode(prompt_ids + answer_ids) != self.decode(whole):
            raise UnfitError("the answer cannot follow the prompt's tokens", "End the prompt with a line break.")
        return prompt_ids, answer_ids

    def _following(self, text: str) -> Ids:
        head = self.special.split(text, maxsplit=1)[0]
        return self._continuation(head.replace(MARK, "")) + self._encode(text[len(head) :])

    def _continuation(self, text: str) -> Ids:
        """Tokens for text in mid-sequence. An anchor in front takes the space that some tokenizers add at the start."""
        for anchor in _ANCHORS:
            start = self._plain(anchor)
            ids = self._plain(anchor + text, as_text=True)
            if start and ids[: len(start)] == start:
                return ids[len(start) :]
        return self._plain(text, as_text=True)

    def _plain(self, text: str, as_text: bool = False) -> Ids:
        if self._backend is None:
            options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
            return array("i", self.tokenizer.encode(text, **options))
        if self._words is not None and not as_text:
            return self._words.encode(text)
        return _encode_in_rust(self._backend, text, as_text)


def led_by(leading: Ids, ids: Ids) -> Ids:
    """`ids`, with `leading` in front unless it is there already."""
    return ids if ids[: len(leading)] == leading else leading + ids


def _either(spellings: Collection[str]) -> str:
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return "|".join(re.escape(spelling) for spelling in longest_first if len(spelling) > 1) or "(?!)"


def _encode_in_rust(backend: Any, text: str, as_text: bool) -> Ids:
    backend.encode_special_tokens = as_text
    return array("i", backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


class _Remembered(dict[str, bytes]):
    """A word to the packed tokens of `before` and that word."""

    def __init__(self, backend: Any, before: str) -> None:
        self.backend = backend
        self.before = before

    def __missing__(self, word: str) -> bytes:
        ids = _encode_in_rust(self.backend, self.before + word, as_text=False).tobytes()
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
