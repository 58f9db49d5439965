"""Bytes to text, and plain text files to records."""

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
_MOST_BLANK = 8 << 20  # characters of white space in a row
_PRIOR = {"Windows-1252": 1.4}  # by far the commonest, so it wins the near ties that a few accents give
_ENCODING = "Save it as UTF-8, or name its encoding, as in {path: ..., encoding: cp1252}."


def undecodable(place: str) -> DataError:
    """The error for a row with bytes that are not text."""
    return DataError(place, "holds bytes that are not text in the file's encoding, or a NUL", _ENCODING)


def has_undecoded(text: str) -> bool:
    """Whether the text has a NUL, or a byte that its encoding does not allow."""
    return "\0" in text or (not text.isascii() and bool(UNDECODED.search(text)))


def blocks(file: DataFile, reading: Reading) -> Iterator[str]:
    """The file's text in blocks of any size, with `\\n` for every line end."""
    encoding = reading.source.encoding or _guessed_encoding(file, reading)
    with file.open() as raw:
        text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        blank = ""  # held back, so that an endless run of it is refused before any is parsed
        try:
            block = text.read(_BLOCK).removeprefix("\ufeff")
            while block:
                if not block.isspace():
                    yield blank + block
                blank = blank + block if block.isspace() else ""
                if len(blank) > _MOST_BLANK:
                    raise DataError(file.name, "has millions of blank lines or spaces in a row", "Remove them.")
                block = text.read(_BLOCK)
        except UnicodeError as error:
            raise DataError(file.name, f"is not {encoding} text", _ENCODING) from error
        if blank:
            yield blank


def lines(file: DataFile, reading: Reading) -> Iterator[str]:
    """Each with its `\\n`."""
    unfinished = ""
    count = 0
    for block in blocks(file, reading):
        *whole, rest = block.split("\n")
        if len(unfinished) + len(whole[0] if whole else rest) > MAX_RECORD:
            raise too_large(f"{file.name}:{count + 1}")
        if whole:
            whole[0] = unfinished + whole[0]
            unfinished = ""
        unfinished = unfinished + rest
        count = count + len(whole)
        yield from (line + "\n" for line in whole)
    if unfinished:
        yield unfinished


def _guessed_encoding(file: DataFile, reading: Reading) -> str:
    """chardet's guess, from the first block that is not plain ASCII."""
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
    guess = max(guesses, key=lambda one: one["confidence"] * _PRIOR.get(one["encoding"] or "", 1))
    if not guess["encoding"] and guess["mime_type"] != "application/octet-stream":
        raise file.damaged(ValueError(f"it is {guess['mime_type']}"))
    name = guess["encoding"] or "utf-8"  # with a stray NUL, whose row is named
    if not name.lower().startswith("utf"):
        text = sample.decode(name, "replace")
        words = next((line for line in text.splitlines() if not line.isascii()), "")
        shown = re.search(r".{0,20}[^\0-\x7f].{0,20}|$", words)
        assert shown is not None
        reading.warnings.append(f'{file.name} is not UTF-8, and was read as {name}: "{shown[0]}". Set encoding if not')
    return name


def _is_mostly_utf8(sample: bytes) -> bool:
    """chardet rules UTF-8 out for one damaged byte, which is to cost its row and not garble every other."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample, final=len(sample) < _BLOCK)
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "\0" not in text and 2 * text.count("\ufffd") <= beyond_ascii


def read_lines(file: DataFile, reading: Reading) -> Iterator[Record]:
    """A record for each line that is not blank."""
    for number, line in enumerate(lines(file, reading), 1):
        if line.strip():
            yield _record(file, number, line.removesuffix("\n"))


def read_text(file: DataFile, reading: Reading) -> Iterator[Record]:
    """A file is one document. A very long one goes on over several records, so that it is never all in memory."""
    text = ""
    line = 1
    for block in blocks(file, reading):
        if len(text) >= _PIECE:
            end = text.rfind("\n") + 1 or len(text)
            yield _record(file, line, text[:end], continues=True)
            text, line = text[end:], line + text.count("\n")
        text += block
    if text:
        yield _record(file, line, text)


def _record(file: DataFile, line: int, text: str, continues: bool = False) -> Record:
    if bad := UNDECODED.search(text):
        return Record(file.name, line, undecodable(f"{file.name}:{line + text.count(chr(10), 0, bad.start())}"))
    return Record(file.name, line, {"text": text}, continues)
