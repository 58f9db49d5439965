"""Defines the failures that get a short message and an exit status instead of a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Sequence


class FtcliError(Exception):
    """A command failed in a known way. The message gives the place, the cause and the fix."""

    status = 1


class InputError(FtcliError):
    """The recipe, the data or the command line is wrong."""

    status = 2


class RunError(FtcliError):
    """The input was acceptable, and the run failed."""


class SharedError(RunError):
    """Every rank has failed at the same point, so they can still save a checkpoint together."""


class NotFiniteError(RunError):
    """The model's loss, gradient or output is not finite. No such update has been applied."""


class TooLargeError(MemoryError):
    """A pass did not fit, and could not be made smaller. The weights are unharmed."""


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the choice that `word` is most likely a misspelling of, or None if none is close. It ignores case."""
    lowered = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=cutoff)
    return lowered[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Returns the sentence that suggests the `closest` choice, or None if none is close."""
    near = closest(word, choices, cutoff)
    return f"Did you mean {near}?" if near else None


def listing(names: Sequence[str], limit: int = 8) -> str:
    """Joins names with commas for a message. After `limit` of them, it only says how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def causes(error: BaseException) -> list[BaseException]:
    """Returns an exception and the chain of those that led to it, the original cause last."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an exception means that memory ran out, on the CPU or on any device."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    # Only CUDA's allocator has a type for it. The CPU's, MPS's and the libraries' raise a plain RuntimeError.
    wording = re.search("out of memory|can't allocate memory|ALLOC_FAILED|bad_alloc", str(error))
    return isinstance(error, RuntimeError) and bool(wording)


def full_disk(error: BaseException) -> str | None:
    """Returns the system's message for a full disk or quota if that caused the exception, and otherwise None."""
    for number in (errno.ENOSPC, errno.EDQUOT):
        message = os.strerror(number)  # libraries in Rust and C pass on only this, and not the number
        if any(message in str(link) for link in causes(error)):
            return message
    return None


def first_line(error: BaseException) -> str:
    """Returns the first line of an exception's message, cut to 300 characters, or its type's name if it has none."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
