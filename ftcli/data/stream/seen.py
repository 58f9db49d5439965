"""What a stream's rows have shown so far. It takes the place of the sample's facts as training reads on."""

from collections.abc import Iterable

from pydantic import BaseModel

from ftcli.data.cache.findings import long_answer
from ftcli.data.cache.splits import Split, labels_among


class Seen(BaseModel):
    """The facts about rows that the commands after training go by."""

    systems: list[str] = []  # up to two different system messages
    labels: list[str] | None = []  # the different answers; None once they are too many or too long for labels
    longest: int = 0  # the tokens of the longest sequence
    long_answer: int = 0  # the most, over the buffers, that 95% of a buffer's answers are within

    @classmethod
    def in_rows(cls, rows: Split) -> "Seen":
        """Returns the facts of a sample, a buffer or a whole split."""
        if not len(rows):
            return cls()
        summaries = [share.origin.store.summary for share in rows.shares]
        return cls(
            systems=_two(text for summary in summaries for text in summary.systems),
            labels=labels_among(text for summary in summaries for text in summary.answers),
            longest=int(rows.column("longest")[rows.used].max()),
            long_answer=long_answer(rows),
        )

    def __or__(self, other: "Seen") -> "Seen":
        has_labels = self.labels is not None and other.labels is not None
        return Seen(
            systems=_two([*self.systems, *other.systems]),
            labels=labels_among([*(self.labels or ()), *(other.labels or ())]) if has_labels else None,
            longest=max(self.longest, other.longest),
            long_answer=max(self.long_answer, other.long_answer),
        )


def _two(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))[:2]
