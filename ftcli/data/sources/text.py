"""Bytes to text, and plain text files to records."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

from ftcli.data.records import MAX_RECORD, DataError, Record, too_large
from ftcli.data.sources.files import DataFile, Reading

UNDECODED = re.compile("[\0\ud800-\udfff]")  # what a byte that the encoding does not allow has become
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BLOCK = 1 << 20
_PIECE = 4 << 20  # characters of a text file in one record
_ENCODING = "Save it as UTF-8, or name its encoding, as in {path: ..., encoding: cp1252}."
# What other code pages look like when read as Windows-1252: a run of accented letters, a symbol or a capital inside
# a word, or a letter that is rare in the West.
_NOT_WESTERN = re.compile(
    r"[À-ÿ]{4}|[^\0-\x7f]{6}|[a-z][À-ÖØ-ÞŠŒŽŸ]|[ðþÐÞýÝ\ufffd]"
    r"|[^\W\d_][¡-©«¬®-±³¶\xb8¹»-¿ƒ†‡‰\u02c6\u02dc\u2039\u203a\xd7÷][^\W\d_]"
)


def undecodable(place: str) -> DataError:
    return DataError(place, "holds bytes that are not text in the file's encoding, or a NUL", _ENCODING)


def has_undecoded(text: str) -> bool:
    return "\0" in text or (not text.isascii() and bool(UNDECODED.search(text)))


def blocks(file: DataFile, reading: Reading, by_line: bool = False) -> Iterator[str]:
    """The file's text with `\\n` for every line end: line by line, or in blocks of any size."""
    with file.open() as raw:
        encoding = reading.source.encoding or _encoding(raw, file, reading)
    with file.open() as raw:
        text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
        try:
            number = 1
            block = (text.readline(MAX_RECORD + 1) if by_line else text.read(_BLOCK)).removeprefix("\ufeff")
            while block:
                if len(block) > MAX_RECORD:
                    raise too_large(f"{file.name}:{number}")
                yield block
                number, block = number + 1, text.readline(MAX_RECORD + 1) if by_line else text.read(_BLOCK)
        except UnicodeError as error:
            raise DataError(file.name, f"is not {encoding} text", _ENCODING) from error


def _encoding(raw: IO[bytes], file: DataFile, reading: Reading) -> str:
    """A byte-order mark decides, else the first block that has a byte beyond ASCII."""
    block, line = raw.read(_BLOCK), 1
    if marked := next((name for mark, name in _MARKS.items() if block.startswith(mark)), None):
        return marked
    if block.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"%PDF-")):
        raise file.damaged(ValueError("it is not text"))
    for name, zeros in (("utf-16-le", block[1:64:2]), ("utf-16-be", block[:64:2])):
        if zeros.count(0) > len(zeros) / 2:
            return name
    for _ in range(MAX_RECORD // _BLOCK):
        if not block or not block.isascii():
            break
        block, line = raw.read(_BLOCK), line + block.count(b"\n")
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(block, final=len(block) < _BLOCK)
    stray = re.findall("[\udc80-\udcff]", as_utf8)
    if len(stray) <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - len(stray):
        return "utf-8"  # at worst a few rows are damaged, and those are named
    western = block.decode("cp1252", "replace")
    odd = _NOT_WESTERN.search(western)
    at = odd or re.search(r"[^\0-\x7f]", western)
    assert at is not None
    place, sample = f"{file.name}:{line + western.count(chr(10), 0, at.start())}", _around(western, at.start())
    if odd:
        raise DataError(place, f'is not UTF-8, and as Windows-1252 it reads "{sample}"', _ENCODING)
    reading.warnings.append(f'{place} is not UTF-8, and was read as Windows-1252: "{sample}". Set encoding if not')
    return "cp1252"


def _around(text: str, index: int) -> str:
    return text[max(0, index - 15) : index].rpartition("\n")[2] + text[index : index + 15].splitlines()[0]


def read_lines(file: DataFile, reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(blocks(file, reading, by_line=True), 1):
        if line.strip():
            yield _record(file, number, line.removesuffix("\n"))


def read_text(file: DataFile, reading: Reading) -> Iterator[Record]:
    """A file is one document. A very long one goes on over several records, so that it is never all in memory."""
    text, line = "", 1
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
