"""Whoever is watching a run, or the work before it."""

from typing import Any


class Observer:
    """This one ignores everything."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def warn_from_rank(self, text: str) -> None:
        """A warning about something that happened in this process alone."""
        self.warn(text)

    def progress(self, what: str, rows: int, share: float) -> None:
        """`rows` stays 0 for work that is not on rows."""

    def progress_done(self) -> None:
        pass

    def metrics(self, line: dict[str, Any], total_steps: int) -> None:
        pass
