"""Defines the Observer, through which a command reports what it is doing."""

from typing import Any


class Observer:
    """Receives a command's notes, warnings and progress. This class ignores them all; a subclass shows them."""

    def note(self, text: str) -> None:
        """Receives a line of information."""

    def warn(self, text: str) -> None:
        """Receives a warning."""

    def warn_from_rank(self, text: str) -> None:
        """Receives a warning about something that happened in this process alone, and not on every rank."""
        self.warn(text)

    def progress(self, what: str, rows: int, share: float) -> None:
        """Receives the share, from 0 to 1, that is done of the work `what`. `rows` stays 0 if it is not on rows."""

    def progress_done(self) -> None:
        """Marks the end of the work that `progress` has been reporting."""

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        """Receives the metrics of one training step or evaluation."""
