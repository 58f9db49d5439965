"""Shows progress on stderr: as a live bar on a terminal, and as plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from ftcli.cli.common import err, printable, tell, warn
from ftcli.observer import Observer

_PLAIN_EVERY = 10  # seconds between lines, where there is no live bar
_BAR_AFTER = 0.3  # seconds. Work that is over sooner is not shown


def duration(seconds: float) -> str:
    """Formats a number of seconds as hours:minutes:seconds."""
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def display(rank: int = 0) -> Iterator[Observer]:
    """Yields the Observer that prints a command's progress, and closes it afterwards. Only rank 0 shows progress."""
    shown = Display()
    try:
        yield _OtherRank(rank) if rank else shown
    finally:
        shown.close()


class _OtherRank(Observer):
    """Shows only what the first rank cannot know."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def warn_from_rank(self, text: str) -> None:
        warn(f"On rank {self._rank}: {text}")


def _is_live() -> bool:
    return err.is_terminal and not err.is_dumb_terminal


def _bar(transient: bool = False) -> Progress:
    what = TextColumn("{task.description}", markup=False)
    status = TextColumn("{task.fields[status]}")
    bar = Progress(what, BarColumn(None), status, console=err, expand=True, redirect_stdout=False, transient=transient)
    bar.add_task("", status="")
    return bar


class Display(Observer):
    """Prints notes, warnings and progress on stderr."""

    def __init__(self) -> None:
        self._bar = _bar()
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)  # the steps that speed is averaged over
        self._printed = -float("inf")
        self._waiting: Progress | None = None  # the bar of work other than training steps
        self._waiting_since: float | None = None

    def close(self) -> None:
        """Stops the training bar, and leaves it on the screen."""
        if self._bar.live.is_started:
            self._bar.stop()

    def note(self, text: str) -> None:
        tell(text)

    def warn(self, text: str) -> None:
        warn(text)

    def progress(self, what: str, rows: int, share: float) -> None:
        """Shows how far some work has come, unless it is over in a moment."""
        now = time.monotonic()
        what = printable(what)
        count = f"{rows:,} rows" if rows else ""
        self._waiting_since = self._waiting_since or now
        if not _is_live():
            if now - self._waiting_since >= _PLAIN_EVERY:
                self._waiting_since = now
                self.note(f"{what}: {count} so far, {share:.0%}" if count else f"{what}: {share:.0%}")
        elif now - self._waiting_since >= _BAR_AFTER:
            if self._waiting is None:
                self._waiting = _bar(transient=True)
                self._waiting.start()
            self._waiting.update(TaskID(0), description=what, completed=share, total=1, status=count)

    def progress_done(self) -> None:
        if self._waiting is not None:
            self._waiting.stop()
        self._waiting = None
        self._waiting_since = None

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        """Prints an evaluation's metrics, or shows a training step's loss, the speed and the time left."""
        step = line["step"]
        if line["split"] == "eval":
            values = (f"{name} {value:.4g}" for name, value in line.items() if name not in ("split", "step"))
            self.note(f"eval at step {step}  " + "  ".join(values))
            return
        self._recent.append(line)
        seconds = sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["computed_tokens"] for recent in self._recent) / seconds
        left = duration((total_steps - step) * seconds / len(self._recent))
        more = "".join(f"  {name} {line[name]:.2f}" for name in ("accuracy", "reward") if name in line)
        where = f"step {step}/{total_steps}"
        status = f"loss {line['loss']:.4f}{more}  {speed:,.0f} tokens/s  {left} left"
        if _is_live():
            self._bar.update(TaskID(0), description=where, completed=step, total=total_steps, status=status)
            self._bar.start()
        elif step == total_steps or time.monotonic() - self._printed >= _PLAIN_EVERY:
            self._printed = time.monotonic()
            self.note(f"{where}  {status}")
