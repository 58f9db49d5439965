"""Notices a tool whose calls all fail.

Every rank has all the rollouts of a batch. So all ranks count alike, and stop at the same step without communicating.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ftcli.errors import SharedError
from ftcli.rewards.blame import Blame
from ftcli.rewards.toolbox import Attempt

MANY_CALLS = 20
MANY_BATCHES = 3  # so that a short outage, or a single batch's prompts, do not stop a run


@dataclass
class _Streak:
    """Counts a tool's failures since the last batch in which a call to it worked."""

    batches: int = 0
    counts: Counter[Blame] = field(default_factory=Counter)
    examples: dict[Blame, str] = field(default_factory=dict)

    @property
    def is_broken(self) -> bool:
        """Says whether the tool is to blame. A few timeouts among many refusals may still be the model's doing."""
        faults = self.counts[Blame.TOOL]
        return self.batches >= MANY_BATCHES and faults >= MANY_CALLS and faults > self.counts[Blame.UNKNOWN]

    def describe(self, tool: str) -> str:
        """Says how many calls have failed, and quotes the failure that tells most about the tool."""
        blame = next(blame for blame in (Blame.TOOL, Blame.UNKNOWN, Blame.MODEL) if blame in self.examples)
        total = self.counts.total()
        calls = "its last call" if total == 1 else f"each of its last {total:,} calls"
        return f"The tool {tool} failed on {calls}. {self.examples[blame]}"

    def warning(self, tool: str) -> str:
        if self.counts[Blame.TOOL]:
            return f"{self.describe(tool)}\n  Check the tool."
        return f"{self.describe(tool)}\n  Check the tool, unless the model has yet to learn how to call it."


class ToolHealth:
    """Counts each tool's failures in a row, batch by batch."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self._streaks: dict[str, _Streak] = defaultdict(_Streak)
        self._have_worked: set[str] = set()
        self._warned_of: set[str] = set()

    def record(self, attempts: Iterable[Attempt]) -> None:
        """Takes a batch's calls, and warns once of each tool that keeps failing."""
        by_tool = defaultdict(list)
        for attempt in attempts:
            by_tool[attempt.tool].append(attempt.failure)

        for tool, outcomes in by_tool.items():
            failures = [failure for failure in outcomes if failure]
            if len(failures) < len(outcomes):
                self._have_worked.add(tool)
                self._streaks.pop(tool, None)
                continue
            streak = self._streaks[tool]
            streak.batches += 1
            for blame, description in failures:
                streak.counts[blame] += 1
                streak.examples[blame] = description
            starts_broken = tool not in self._have_worked and streak.counts[Blame.TOOL] > 0
            if tool not in self._warned_of and (starts_broken or streak.counts.total() >= MANY_CALLS):
                self._warned_of.add(tool)
                self.warn(streak.warning(tool))

    def require_working_tools(self) -> None:
        """Raises an error on every rank if a tool has kept failing through its own fault, and not the model's."""
        for tool, streak in self._streaks.items():
            if streak.is_broken:
                raise SharedError(f"{streak.describe(tool)}\n  Correct the tool, and run the same command to resume.")

    def failing_tools(self) -> list[str]:
        """Returns a warning for each tool that has never worked, or has stopped working."""
        return [
            streak.warning(tool)
            for tool, streak in self._streaks.items()
            if tool not in self._have_worked or streak.counts.total() >= MANY_CALLS
        ]
