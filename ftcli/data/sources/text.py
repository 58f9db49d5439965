"""Decodes a file's bytes to text, and reads plain text files as records."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from ftcli.data.records import MAX_RECORD, DataError, Record, too_large
from ftcli.data.sources.files import DataFile, Reading

UNDECODED = re.compile("[\0\ud800-\udfff]")  # what a byte that the encoding does not allow has become
_BLOCK = 1 << 20
_PIECE = 4 << 20  # characters of a text file in one record
_MAX_BLANK = 8 << 20  # characters of white space in a row
_PRIOR = {"Windows-1252": 1.4}  # by far the commonest, so it wins the near ties that a few accents give
_ENCODING = "Save it as UTF-8, or name its encoding, as in {path: ..., encoding: cp1252}."


def undecodable(place: str) -> DataError:
    """Returns the error for a row with bytes that are not text."""
    return DataError(place, "holds bytes that are not text in the file's encoding, or a NUL", _ENCODING)


def has_undecoded(text: str) -> bool:
    """Returns whether the text has a NUL, or a byte that its encoding does not allow."""
    return "\0" in text or (not text.isascii() and bool(UNDECODED.search(text)))


def blocks(file: DataFile, reading: Reading) -> Iterator[str]:
    """Yields the file's text in blocks of any size, with `\\n` for every line end."""
    encoding = reading.source.encoding or _guessed_encoding(file, reading)
    with file.open() as raw:
        text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        blank = ""  # held back, so that an endless run of it is refused before any is parsed
        try:
            block = text.read(_BLOCK).removeprefix("\ufeff")
            while block:
                if block.isspace():
                    blank += block
                else:
                    yield blank + block
                    blank = ""
                if len(blank) > _MAX_BLANK:
                    raise DataError(file.name, "has millions of blank lines or spaces in a row", "Remove them.")
                block = text.read(_BLOCK)
        except UnicodeError as error:
            raise DataError(file.name, f"is not {encoding} text", _ENCODING) from error
        if blank:
            yield blank


def lines(file: DataFile, reading: Reading) -> Iterator[str]:
    """Yields the file's lines, each with its `\\n`. Raises if a line is over the limit for a row."""
    unfinished = ""
    count = 0
    for block in blocks(file, reading):
        *whole, rest = block.split("\n")
        if len(unfinished) + len(whole[0] if whole else rest) > MAX_RECORD:
            raise too_large(f"{file.name}:{count + 1}")
        if whole:
            whole[0] = unfinished + whole[0]
            unfinished = ""
        unfinished += rest
        count += len(whole)
        yield from (line + "\n" for line in whole)
    if unfinished:
        yield unfinished


def _guessed_encoding(file: DataFile, reading: Reading) -> str:
    """Guesses a file's encoding from its first block that is not plain ASCII, and warns unless it is UTF."""
    with file.open() as raw:
        start = islice(iter(partial(raw.read, _BLOCK), b""), MAX_RECORD // _BLOCK)
        sample = next((block for block in start if not block.isascii() or b"\0" in block), b"")
    if _is_mostly_utf8(sample):
        return "utf-8"
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, encoding_era=era, max_bytes=_BLOCK, prefer_superset=True
    )
    guess = max(guesses, key=lambda guess: guess["confidence"] * _PRIOR.get(guess["encoding"] or "", 1))
    if not guess["encoding"] and guess["mime_type"] != "application/octet-stream":
        raise file.damaged(ValueError(f"it is {guess['mime_type']}"))
    name = guess["encoding"] or "utf-8"  # with a stray NUL, whose row is named
    if not name.lower().startswith("utf"):
        text = sample.decode(name, "replace")
        words = next((line for line in text.splitlines() if not line.isascii()), "")
        shown = re.search(r".{0,20}[^\0-\x7f].{0,20}|$", words)
        assert shown is not None
        reading.warnings.append(
            f'{file.name} is not UTF-8, and was read as {name}: "{shown[0]}". If that looks wrong, set encoding'
        )
    return name


def _is_mostly_utf8(sample: bytes) -> bool:
    """Returns whether at least half of the characters beyond ASCII are valid UTF-8, and none is a NUL.

    chardet rules UTF-8 out for one damaged byte. That byte should cost its row, and not garble every other.
    """
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample, final=len(sample) < _BLOCK)
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "\0" not in text and 2 * text.count("\ufffd") <= beyond_ascii


def read_lines(file: DataFile, reading: Reading) -> Iterator[Record]:
    """Yields a record for each line that is not blank."""
    for number, line in enumerate(lines(file, reading), 1):
        if line.strip():
            yield _record(file, number, line.removesuffix("\n"))


def read_text(file: DataFile, reading: Reading) -> Iterator[Record]:
    """Yields a text file as one document. A very long file takes several records, so it is never all in memory."""
    text = ""
    line = 1
    for block in blocks(file, reading):
        if len(text) >= _PIECE:
            end = text.rfind("\n") + 1 or len(text)
            yield _record(file, line, text[:end], continues=True)
            line += text.count("\n")
            text = text[end:]
        text += block
    if text:
        yield _record(file, line, text)


def _record(file: DataFile, line: int, text: str, continues: bool = False) -> Record:
    bad_character = UNDECODED.search(text)
    if bad_character:
        bad_line = line + text.count("\n", 0, bad_character.start())
        return Record(file.name, line, undecodable(f"{file.name}:{bad_line}"))
    return Record(file.name, line, {"text": text}, continues)
