"""Carries a teacher's next-token distributions into another tokenizer's vocabulary, by way of the answer's bytes.

Both models cut the same answer into tokens. Each of the student's tokens starts in one of the teacher's, and is given
that place's candidates. A candidate's probability goes to the student's token that its bytes begin with:

    teacher    |123    |      At 1, the candidates 123 and 19 both count for the token 1.
    student    |1|2|3  |      At 2, only those that begin with 1 are left, and they share the listed probability.

    teacher    |Hel|lo |      Hello gets p(Hel) p(lo | Hel), and Hel keeps what is left of p(Hel).
    student    |Hello  |

Where the tokens are the same, so is the distribution. Bytes are held as Latin-1 text, a character for each.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from ftcli.data.encode.tokens import Tokens, UnfitError
from ftcli.forward.head.top_k import NO_TOKEN, TopK

STOP = "\u0100"  # how every stop token is spelt. It is not a byte
_NOT_UTF_8 = re.compile("([\udc80-\udcff]+)")  # as `surrogateescape` decodes such bytes
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PROBE = "Two words,\n1234 more."
# A byte-level vocabulary shows a byte that has no glyph as the next free character from U+0100.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_BYTES = dict(enumerate(_HIDDEN_BYTES, start=0x100))

_Candidates = list[tuple[str, float]]  # the spelling and the probability of each token that is listed for a place


def _as_bytes(text: str) -> str:
    return text.encode(errors="surrogateescape").decode("latin-1")


class Spellings:
    """Knows the bytes of each token of a byte-level or a SentencePiece tokenizer."""

    def __init__(self, tokens: Tokens, stop_ids: Sequence[int]) -> None:
        """Spells the vocabulary. The first of `stop_ids` is the one that ends an answer."""
        self._tokens = tokens
        is_byte_level = "\u0120" in tokens.spelling(tokens.encode("a b")[-1]) + tokens.spelling(tokens.encode(" ")[-1])
        self._by_id: dict[int, str] = {}
        self._ids: dict[str, int] = {}
        self.special_ids = frozenset(tokens.special_ids) - set(stop_ids)
        # Of two tokens with the same bytes the later is kept, so <0x41> gives way to A.
        for token, token_id in sorted(tokens.tokenizer.get_vocab().items(), key=lambda item: item[1]):
            spelling = _as_bytes(token) if token_id in tokens.added else _bytes_of(token, is_byte_level)
            byte = _BYTE_TOKEN.fullmatch(token)
            if byte and not is_byte_level:
                spelling = chr(int(byte[1], 16))
            self._by_id[token_id] = spelling
            if token_id not in stop_ids:
                self._ids[spelling] = token_id
        self._by_id |= dict.fromkeys(stop_ids, STOP)
        self._ids[STOP] = stop_ids[0]
        self._longest = max(map(len, self._ids))

    @property
    def is_exact(self) -> bool:
        """Returns whether the spellings of a text's tokens add up to that text. WordPiece's do not."""
        return self._tokenised(_PROBE) is not None

    def of(self, token_id: int) -> str:
        """Returns a token's bytes. An id in the head's padding has none."""
        return self._by_id.get(token_id, "")

    def text(self, ids: Collection[int]) -> str:
        """Returns the bytes of some tokens."""
        return "".join(map(self.of, ids))

    def exactly(self, spelling: str) -> int | None:
        """Returns the token that has just these bytes, if there is one."""
        return self._ids.get(spelling)

    def first(self, text: str, but: Collection[int] = ()) -> int | None:
        """Returns the longest token that these bytes begin with, if there is one that is not in `but`."""
        for length in range(min(len(text), self._longest), 0, -1):
            token_id = self._ids.get(text[:length])
            if token_id is not None and token_id not in but:
                return token_id
        return None

    def encode(self, text: str) -> list[int]:
        """Returns tokens that spell these bytes, as far as any can: the tokenizer's own choice, where it has one.

        It has none for bytes that are not UTF-8, which a sample may hold, or for text that it would normalise.
        A special token that the bytes spell out stays text.
        """
        body, stop, _ = text.partition(STOP)
        ids: list[int] = []
        for piece in _NOT_UTF_8.split(body.encode("latin-1").decode(errors="surrogateescape")):
            spelt = self._tokenised(piece) or self._longest_first(_as_bytes(piece))
            ids += spelt
            if self.text(spelt) != _as_bytes(piece):
                return ids
        return [*ids, self._ids[STOP]] if stop else ids

    def _tokenised(self, text: str) -> list[int] | None:
        """Returns the tokenizer's tokens for a text in mid-sequence, or None if they do not spell it."""
        if not _NOT_UTF_8.match(text):
            with suppress(UnfitError):
                ids = self._tokens.encode_pair("\n", self._tokens.escape(text))[1].tolist()
                if self.text(ids) == _as_bytes(text):
                    return ids
        return None

    def _longest_first(self, text: str) -> list[int]:
        ids = []
        token_id = self.first(text, but=self.special_ids)
        while token_id is not None:
            ids.append(token_id)
            text = text[len(self.of(token_id)) :]
            token_id = self.first(text, but=self.special_ids)
        return ids


def _bytes_of(token: str, is_byte_level: bool) -> str:
    if is_byte_level:
        return token.translate(_TO_BYTES)
    return _as_bytes(token.replace("\u2581", " "))


@dataclass(frozen=True)
class Aligner:
    """Tokenises the student's answers for the teacher, and restates the teacher's scores in the student's tokens."""

    student: Spellings
    teacher: Spellings
    student_lead: str = ""  # the white space that each model's template puts before an answer
    teacher_lead: str = ""

    def teacher_ids(self, answer: Sequence[int]) -> list[int]:
        """Returns the teacher's tokens for the student's answer. A special token that both have is read as that."""
        texts = [""]
        specials = []  # the teacher's, one between each two texts
        for token_id in answer:
            spelling = self.student.of(token_id)
            theirs = self.teacher.exactly(spelling)
            if token_id in self.student.special_ids and theirs is not None and theirs in self.teacher.special_ids:
                specials.append(theirs)
                texts.append("")
            else:
                texts[-1] += spelling
        texts[0] = self.teacher_lead + texts[0].removeprefix(self.student_lead)
        ids: list[int] = []
        for number, text in enumerate(texts):
            spelt = self.teacher.encode(text)
            ids += spelt
            if self.teacher.text(spelt) != text:  # the teacher cannot spell the rest
                break
            ids += specials[number : number + 1]
        return ids

    def carried(self, answer: Sequence[int], read: Sequence[int], scores: TopK) -> TopK:
        """Returns a TopK for the answer's tokens, from the `scores` of the teacher's tokens `read`.

        A token that the teacher has not read lists nothing. All is then in the last bucket, and the token costs 0.
        """
        text = self.student.text(answer)
        pieces = [self.teacher.of(token_id) for token_id in read]
        candidates = [
            [(self.teacher.of(token_id), p) for token_id, p in zip(ids, row, strict=True) if token_id != NO_TOKEN]
            for ids, row in zip(scores.ids.tolist(), scores.probabilities.tolist(), strict=True)
        ]
        if pieces:
            lead = self.student_lead if text.startswith(self.student_lead) else ""
            pieces[0] = lead + pieces[0].removeprefix(self.teacher_lead)
            candidates[0] = [(lead + spelling.removeprefix(self.teacher_lead), p) for spelling, p in candidates[0]]
        reading = _Reading(text, list(accumulate(map(len, pieces), initial=0)), candidates)
        places = []
        start = 0
        for token_id in answer:
            masses = self._masses(reading, start, token_id)
            places.append({listed: math.log(mass) for listed, mass in masses.items() if mass > 0})
            start += len(self.student.of(token_id))
        return TopK.of(places, scores.ids.shape[1] + 1)  # the candidate that was read may count for two tokens

    def _masses(self, reading: "_Reading", start: int, token_id: int) -> dict[int, float]:
        """Returns the teacher's probabilities for the student's tokens at byte `start`, where `token_id` stands."""
        masses: dict[int, float] = defaultdict(float)
        if start >= reading.starts[-1]:
            return masses
        written = self.student.of(token_id)
        place = bisect_right(reading.starts, start) - 1
        read = reading.text[start : reading.starts[place + 1]]
        for spelling, mass in reading.continuations(place, start).items():
            target = self.student.first(spelling)
            if spelling == written:  # several ids may be spelt so, as stop tokens are
                target = token_id
            elif spelling == read and written.startswith(read):
                share = reading.probability(place + 1, start + len(written))
                masses[token_id] += mass * share
                mass *= 1 - share
            elif spelling == read and self.student.exactly(read) is None:  # the longest token may not be the usual one
                target = token_id
            if target is not None:
                masses[target] += mass
        return masses


@dataclass(frozen=True)
class _Reading:
    """An answer as the teacher has read it."""

    text: str
    starts: list[int]  # the first byte of each of the teacher's tokens, and then the end of the last
    candidates: list[_Candidates]  # for each of those tokens

    def continuations(self, place: int, start: int) -> dict[str, float]:
        """Returns how the candidates of a place go on from byte `start`, given the bytes before that."""
        passed = self.text[self.starts[place] : start]
        left: dict[str, float] = defaultdict(float)
        for spelling, p in self.candidates[place]:
            if p and spelling.startswith(passed) and spelling != passed:
                left[spelling[len(passed) :]] += p
        if not passed or not left:
            return left
        # How the unlisted tokens begin is unknown, so they are taken to keep their share.
        scale = sum(p for _, p in self.candidates[place]) / sum(left.values())
        return {spelling: p * scale for spelling, p in left.items()}

    def probability(self, place: int, end: int) -> float:
        """Returns the probability that the text goes on as it does from the teacher's token `place` to byte `end`."""
        total = 1.0
        while place < len(self.candidates) and self.starts[place] < end:
            piece = self.text[self.starts[place] : min(end, self.starts[place + 1])]
            total *= sum(p for spelling, p in self.candidates[place] if spelling.startswith(piece))
            place += 1
        return min(total, 1.0)
