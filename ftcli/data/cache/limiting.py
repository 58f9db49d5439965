"""Chooses the records that a source's `limit` keeps. The choice depends on no seed."""

import heapq
from collections.abc import Iterable

from ftcli.data.cache.blocks import prompt_hash, rank
from ftcli.data.formats.conversation import Conversation
from ftcli.data.formats.parse_record import RecordParser
from ftcli.data.records import DataError, Record


def sample_of_rows(records: Iterable[tuple[int, Record]], limit: int) -> set[int]:
    """Returns the numbers of `limit` records, each as likely as any other."""
    return set(heapq.nsmallest(limit, (number for number, _ in records), key=_rank))


def sample_of_prompts(records: Iterable[tuple[int, Record]], limit: int, parser: RecordParser) -> set[int]:
    """Returns the numbers of `limit` records, which are all the records of prompts that are drawn evenly.

    Evaluation takes a prompt's rows as its references. A sample of rows would favour the prompts that have many, and
    lose most of them. Where no prompt repeats, the two samples are the same.
    """
    first_numbers: dict[int, int] = {}

    def order(numbered: tuple[int, Record]) -> tuple[int, int]:
        number, record = numbered
        prompt = _prompt_of(record, parser)
        first = number if prompt is None else first_numbers.setdefault(prompt, number)
        return _rank(first), _rank(number)

    return {number for number, _ in heapq.nsmallest(limit, records, key=order)}


def _rank(number: int) -> int:
    return rank(b"%d" % number)


def _prompt_of(record: Record, parser: RecordParser) -> int | None:
    """Returns the hash of a conversation's prompt. Any other record, and one with images, stands alone."""
    try:
        row = parser.parse(record)
    except DataError:  # it is reported if it is drawn
        return None
    return prompt_hash(row, row.context(-1)) if isinstance(row, Conversation) and not row.images else None
