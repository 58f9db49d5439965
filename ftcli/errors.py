"""The failures that get a short message and an exit status instead of a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Sequence


class FtcliError(Exception):
    """The message gives the place, the cause and the fix."""

    status = 1


class InputError(FtcliError):
    """The recipe, the data or the command line is wrong."""

    status = 2


class RunError(FtcliError):
    """The input was acceptable, and the run failed."""


class SharedError(RunError):
    """A failure that every rank raises at the same point, so that they can still save a checkpoint together."""


class TooLargeError(MemoryError):
    """A pass did not fit, and could not be made smaller. The weights are unharmed."""


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=cutoff)
    return lowered[matches[0]] if matches else None


def listing(names: Sequence[str], most: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def causes(error: BaseException) -> list[BaseException]:
    """An exception and those that led to it."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator raises a type of its own; the CPU's, MPS's and the libraries' raise RuntimeError."""
    said = re.search("out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc", str(error))
    named = type(error).__name__ == "OutOfMemoryError"
    return named or isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(said))


def full_disk(error: BaseException) -> str | None:
    """The system's words, if a full disk or quota is behind it. Libraries in Rust and C pass on only the words."""
    words = (os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT))
    return next((one for one in words if any(one in str(link) for link in causes(error))), None)


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
