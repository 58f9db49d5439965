"""Keeps a long run alive when nobody reads its output any more."""

import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    """Drops what it cannot write, and raises no error."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlive_readers() -> None:
    """Makes stdout and stderr drop what cannot be written, so that a closed pipe or a hang-up does not end the run."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # it was closed before the command began
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif stream is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True))
