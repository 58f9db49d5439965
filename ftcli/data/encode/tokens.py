"""Turns text into token ids, with the two things that a plain `encode` cannot do.

Continuing: `Answer: ` + `yes` tokenises as a whole to `Answer`, `:`, ` yes`, but at inference the model is given the
prompt's own tokens, which end in a lone space. So the prompt keeps its tokens and the answer follows them.

Escaping: a special token spelt out in a user's text must stay text. A mark inside its spelling carries it through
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
_ANCHORS = ("\n", "0", "=", "a")  # see `_continuation`
_MAX_PIECE_CHARACTERS = 1 << 20  # in all the pieces of text whose tokens are remembered
_AT_ONCE = 1 << 16  # characters of a document; a tokenizer needs hundreds of bytes for each
# Where to cut a document, best first: between words, between lines, after a sentence in a script without spaces.
_BREAKS = [re.compile(p) for p in (r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)", r"(?<=\n)(?=\S)", r"(?<=[.,\u3002\uff0c])(?=\w)")]
_BETWEEN_WORDS = re.compile(r" (?<=\S )(?=\S)")
_OTHER_SPACE = re.compile(r" (?!(?<=\S )\S)")
_TEST_WORDS = (
    "a",
    "Bc",
    "7",
    "1234",
    "é",
    "中",
    "ж",
    ".",
    "'s",
    "),",
    "-",
    "_",
    "<",
    ">",
    "🙂",
    "\u0301",
    "a\n\tb",
    "a  b",
)
_MAX_WORDS = 200_000  # that are remembered
_MAX_WORD_LENGTH = 48  # characters


class UnfitError(Exception):
    """A conversation cannot be turned into tokens faithfully. The arguments are the cause and the fix."""


class Tokens:
    """Wraps a tokenizer with ftcli's ways of encoding and decoding."""

    def __init__(self, tokenizer: Any, for_data: Collection[str] = ()) -> None:
        """Wraps the tokenizer. `for_data` are special tokens that the data may spell out, so none is escaped."""
        self.tokenizer = tokenizer
        self.size = len(tokenizer)
        self.added: dict[int, Any] = dict(tokenizer.added_tokens_decoder)
        self.special_ids = {i for i, token in self.added.items() if token.special} | set(tokenizer.all_special_ids)
        spellings = set(tokenizer.convert_ids_to_tokens(list(self.special_ids)))
        self.special = re.compile(f"({_any_of(spellings)})")
        self.reserved = re.compile(_any_of(spellings - set(for_data)))
        self._first_character = re.compile(f"(?={self.reserved.pattern})(.)", re.DOTALL)
        self._backend: Any = None
        self._words: Words | None = None
        self._cuts = re.compile("(?!)")
        self._pieces: dict[str, Ids] = {}
        self._piece_characters = 0

    def speed_up(self, marker_ids: Collection[int], sample: str) -> None:
        """Calls the Rust tokenizer directly, and cuts at the markers, unless that changes the tokens of `sample`."""
        expected = self._plain(sample)
        spellings = [token.content for token in self.added.values()]
        markers = [self.added[i] for i in marker_ids if i in self.added]
        # A text can be cut before a marker only if the marker always is a token, and takes nothing from its left.
        clean = [token.content for token in markers if not (token.lstrip or token.single_word or token.normalized)]
        clean = [marker for marker in clean if not any(marker in spelling[1:] for spelling in spellings)]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)  # `_plain` has turned its truncation off
        for candidate, cuts in ((backend, clean), (backend, []), (None, [])):  # the fastest first
            self._backend = candidate
            self._cuts = re.compile(f"({_any_of(cuts)})")
            self._pieces = {}
            if self.encode(sample) == expected:
                break
        if self._backend is not None and goes_by_words(self._backend):
            self._words = Words(self._backend)

    def digest(self) -> str:
        """Returns a digest of everything in the tokenizer that decides a text's tokens."""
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
            tokenizer.truncation_side,
            tokenizer.model_input_names,  # which say whether a pair has token types
        )
        return hashlib.sha256(f"{settings}{contents}".encode()).hexdigest()

    def escape(self, text: str) -> str:
        """Returns the text with MARK inside each special token that it spells out, so that they stay text."""
        return self._first_character.sub(rf"\1{MARK}", text)

    def spelling(self, token_id: int) -> str:
        """Returns a token as the vocabulary spells it."""
        return str(self.tokenizer.convert_ids_to_tokens(token_id))

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some tokens, with special tokens. A run of an image's tokens shows its length."""
        if min(ids, default=0) >= 0:
            return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))
        texts = []
        for image_id, group in groupby(ids, lambda token: min(token, 0)):  # 0 for text
            run = list(group)
            if image_id:
                texts.append(f"[{len(run):,} image tokens]")
            else:
                texts.append(self.decode(run))
        return "".join(texts)

    def decode_after(self, last: int, ids: list[int]) -> str:
        """Returns the text of `ids` as they read after the token `last`.

        If they were decoded alone, some tokenizers would drop the space that they begin with.
        """
        return self.decode([last, *ids])[len(self.decode([last])) :]

    @cached_property
    def leading_ids(self) -> Ids:
        """Returns the tokens that the tokenizer puts before plain text: BOS, or none."""
        bare = self._plain("a")
        whole = array("i", self.tokenizer.encode("a"))
        if bare and bare[0] in whole:
            return whole[: whole.index(bare[0])]
        return array("i")

    @cached_property
    def longest_token(self) -> int:
        """Returns the length in characters of the vocabulary's longest token."""
        return max(map(len, self.tokenizer.get_vocab()))

    def plain_markers(self, text: str) -> list[str]:
        """Returns the words in a text that look like special tokens, but that the tokenizer lacks."""
        spellings = {token.content.strip() for token in self.added.values()}
        return [word for word in dict.fromkeys(re.findall(r"<\|\w+\|>", text)) if word not in spellings]

    def encode(self, text: str) -> Ids:
        """Returns a text's tokens, and adds none such as BOS. An escaped special token is encoded as text."""
        ids = array("i")
        if self._piece_characters > _MAX_PIECE_CHARACTERS:
            self._pieces = {}
            self._piece_characters = 0
        first, *rest = self._cuts.split(text)  # each marker, and then the text that follows it
        for piece in (first, *map(add, rest[::2], rest[1::2])):
            if piece not in self._pieces:
                self._pieces[piece] = self._encode(piece)
                self._piece_characters += len(piece)
            ids += self._pieces[piece]
        return ids

    def encode_document(self, text: str) -> Ids:
        """Returns the tokens of a text of any length.

        To bound the memory, a long text is cut between words or lines, where tokenizers seldom or never merge.
        """
        ids = array("i")
        start = 0
        while start < len(text):
            end = _end_of_piece(text, start)
            if start:
                ids += self._following(text[start:end])
            else:
                ids += self._encode(text[:end])
            start = end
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
        """Returns the tokens that a prompt has alone, and the tokens that continue them into the answer."""
        prompt_ids = self.encode(prompt)
        whole = self.encode(prompt + answer)
        if whole[: len(prompt_ids)] == prompt_ids:
            return prompt_ids, whole[len(prompt_ids) :]
        answer_ids = self._following(answer)
        if self.decode(prompt_ids + answer_ids) != self.decode(whole):
            raise UnfitError(
                "the prompt and the answer cannot be tokenised separately without changing the text",
                "End the prompt with a line break.",
            )
        return prompt_ids, answer_ids

    def _following(self, text: str) -> Ids:
        """Returns the tokens of a text that follows other tokens, and may have special tokens itself."""
        head = self.special.split(text, maxsplit=1)[0]
        return self._continuation(head.replace(MARK, "")) + self._encode(text[len(head) :])

    def _continuation(self, text: str) -> Ids:
        """Returns the tokens of plain text in the middle of a sequence.

        Some tokenizers add a space at the start of a text. An anchor in front takes that space, and is then cut off.
        """
        for anchor in _ANCHORS:
            start = self._plain(anchor)
            ids = self._plain(anchor + text, as_text=True)
            if start and ids[: len(start)] == start:
                return ids[len(start) :]
        return self._plain(text, as_text=True)

    def _plain(self, text: str, as_text: bool = False) -> Ids:
        """Calls the tokenizer in the fastest way that is exact. With `as_text`, special tokens are split up."""
        if self._backend is None:
            options = {"add_special_tokens": False, "split_special_tokens": as_text, "verbose": False}
            return array("i", self.tokenizer.encode(text, **options))
        if self._words is not None and not as_text:
            return self._words.encode(text)
        return _encode_in_rust(self._backend, text, as_text)


def led_by(leading: Ids, ids: Ids) -> Ids:
    """Returns `ids` with the `leading` tokens in front, unless they are there already."""
    if ids[: len(leading)] == leading:
        return ids
    return leading + ids


def _end_of_piece(text: str, start: int) -> int:
    """Returns where to cut a document: at the best break within reach, or else at the next space or its end."""
    for pattern in _BREAKS:
        cut = pattern.search(text, start + _AT_ONCE, start + 2 * _AT_ONCE)
        if cut:
            return cut.start()
    cut = _BREAKS[0].search(text, start + _AT_ONCE)
    return cut.start() if cut else len(text)


def _any_of(spellings: Collection[str]) -> str:
    """Returns a pattern that matches any of the spellings, the longest first. Single characters are left out."""
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return "|".join(re.escape(spelling) for spelling in longest_first if len(spelling) > 1) or "(?!)"


def _encode_in_rust(backend: Any, text: str, as_text: bool) -> Ids:
    backend.encode_special_tokens = as_text
    return array("i", backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


class _WordCache(dict[str, bytes]):
    """Maps a word to the packed tokens of `before` and that word. It tokenises a word when it first sees it."""

    def __init__(self, backend: Any, before: str) -> None:
        self.backend = backend
        self.before = before

    def __missing__(self, word: str) -> bytes:
        ids = _encode_in_rust(self.backend, self.before + word, as_text=False).tobytes()
        if len(self) > _MAX_WORDS:
            self.clear()
        if len(word) <= _MAX_WORD_LENGTH:
            self[word] = ids
        return ids


class Words:
    """Encodes text by looking up each word that it has seen before."""

    def __init__(self, backend: Any) -> None:
        self._first = _WordCache(backend, "")
        self._later = _WordCache(backend, " ")

    def encode(self, text: str) -> "array[int]":
        # The plain split is faster, and gives the same words if every space stands alone between two of them.
        first, *rest = _BETWEEN_WORDS.split(text) if _OTHER_SPACE.search(text) else text.split(" ")
        return array("i", self._first[first] + b"".join(map(self._later.__getitem__, rest)))


def goes_by_words(backend: Any) -> bool:
    """Returns whether a Rust tokenizer gives the same tokens for a text as for its words one by one.

    No added token, normaliser or pre-token may then reach across a single space between two words.
    """
    added = backend.get_added_tokens_decoder().values()
    if backend.pre_tokenizer is None or any(token.rstrip or re.search(r"\S ", token.content) for token in added):
        return False
    normaliser: dict[str, Any] = {"normalizers": []}
    if backend.normalizer:
        normaliser = json.loads(backend.normalizer.__getstate__())
    if any(step["type"] != "NFC" for step in normaliser.get("normalizers", [normaliser])):
        return False

    def split(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    pairs = product(_TEST_WORDS, repeat=2)
    return all(split(f"x {a} {b}") == split("x") + split(f" {a}") + split(f" {b}") for a, b in pairs)
