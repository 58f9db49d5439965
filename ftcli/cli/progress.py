"""Training progress on stderr: a live bar on a terminal, plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from ftcli.cli.common import err, printable, warn
from ftcli.run.observer import Observer

_PLAIN_EVERY = 10  # seconds


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def display(visible: bool) -> Iterator[Observer]:
    shown = Display()
    try:
        yield shown if visible else Observer()
    finally:
        shown.close()


class Display(Observer):
    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(bar_width=None), TextColumn("{task.fields[status]}")
        self._bar = Progress(*columns, console=err, expand=True, redirect_stdout=False)
        self._task = self._bar.add_task("", status="")
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._printed = -float("inf")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def note(self, text: str) -> None:
        err.print(printable(text))

    def warn(self, text: str) -> None:
        warn(text)

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        step = line["step"]
        if line["split"] == "eval":
            values = (f"{name} {value:.4g}" for name, value in line.items() if name not in ("split", "step"))
            self.note(f"eval at step {step}  " + "  ".join(values))
            return
        self._recent.append(line)
        seconds = sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["computed_tokens"] for recent in self._recent) / seconds
        left = duration((total_steps - step) * seconds / len(self._recent))
        where, status = f"step {step}/{total_steps}", f"loss {line['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
        if err.is_terminal and not err.is_dumb_terminal:
            self._bar.update(self._task, description=where, completed=step, total=total_steps, status=status)
            self._bar.start()
        elif step == total_steps or time.monotonic() - self._printed >= _PLAIN_EVERY:
            self._printed = time.monotonic()
            self.note(f"{where}  {status}")
