"""Files to the training and evaluation Examples, with every row accounted for."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ftcli.data.conversation import Conversation, read_conversations
from ftcli.data.example import Example
from ftcli.data.merging import Dropped, Merger
from ftcli.errors import InputError, listing
from ftcli.recipe.schema import Data, HeldOut

_OVER_LIMIT = "over the row limit"


@dataclass
class Split:
    """read = used + dropped; truncated rows are among the used."""

    name: str
    read: int
    examples: list[Example] = field(default_factory=list)
    truncated: list[str] = field(default_factory=list)
    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # reason -> sources
    first: Conversation | None = None  # the first row that is used

    def warnings(self) -> Iterator[str]:
        losses = [("truncated to the length limit", self.truncated)]
        losses += [(f"dropped: {reason}", rows) for reason, rows in self.dropped.items() if reason != _OVER_LIMIT]
        for what, rows in losses:
            if rows:
                yield f"{len(rows):,} of {self.read:,} {self.name} rows {what} ({listing(rows, 3)})"


def build_splits(data: Data, merger: Merger) -> tuple[Split, Split | None]:
    train = list(read_conversations(data.train, data))
    if data.eval is None:
        evaluation = None
    elif isinstance(data.eval, HeldOut):
        train, held = _hold_out(train, data.eval)
        evaluation = _merge("eval", held, None, merger)
    else:
        evaluation = _merge("eval", list(read_conversations(data.eval, data)), data.eval.limit, merger)
    return _merge("train", train, data.train.limit, merger), evaluation


def _rank(text: str) -> bytes:
    """An order that looks random and is the same in every run, whatever the seed."""
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _hold_out(rows: list[Conversation], wanted: HeldOut) -> tuple[list[Conversation], list[Conversation]]:
    """Rows with the same prompt stay on one side, so that evaluation never asks what was trained."""
    count = wanted.hold_out if isinstance(wanted.hold_out, int) else max(1, round(wanted.hold_out * len(rows)))
    count = min(count, wanted.limit or count)
    # Chats that all open alike can only be told apart by what follows.
    for answer in (0, -1) if count < len(rows) else ():
        prompts = [_rank("\0".join(message.content for message in row.context(answer))) for row in rows]
        sizes = Counter(prompts)
        held = _about(count, sizes)
        if (
            count / 2
            <= sum(sizes[prompt] for prompt in held)
            <= min(2 * count, wanted.limit or len(rows), len(rows) - 1)
        ):
            pairs = list(zip(rows, prompts, strict=True))
            return [row for row, key in pairs if key not in held], [row for row, key in pairs if key in held]
    why = "would leave nothing to train on" if count >= len(rows) else "would split rows that share a prompt"
    fix = "Hold out another number, or give an evaluation file."
    raise InputError(f"data.eval: holding out {count:,} of {len(rows):,} rows {why}.\n  {fix}")


def _about(count: int, sizes: Counter[bytes]) -> set[bytes]:
    """Prompts whose rows add up to `count` or just under; failing that, the prompt with the fewest."""
    held = set()
    for prompt in sorted(sizes):
        if sizes[prompt] <= count:
            held.add(prompt)
            count -= sizes[prompt]
    return held or {min(sorted(sizes), key=sizes.__getitem__)}


def _merge(name: str, rows: list[Conversation], limit: int | None, merger: Merger) -> Split:
    split = Split(name, read=len(rows))
    sample = set(sorted(range(len(rows)), key=lambda index: _rank(str(index)))[:limit]) if limit else range(len(rows))
    for index, row in enumerate(rows):
        result = merger.merge(row) if index in sample else Dropped(_OVER_LIMIT)
        if isinstance(result, Dropped):
            split.dropped[result.reason].append(row.source)
            continue
        split.first = split.first or row
        split.examples.append(result.example)
        if result.truncated:
            split.truncated.append(row.source)
    if not split.examples:
        reasons = "; ".join(f"{len(rows):,} {reason}" for reason, rows in split.dropped.items())
        fix = "Check the columns that the recipe names."
        if any(reason not in ("no answer", "no prompt", _OVER_LIMIT) for reason in split.dropped):
            fix = (
                f"Raise preprocessing.global_max_sequence_length (now {merger.cap}), or change preprocessing.overflow."
            )
        raise InputError(f"No {name} rows are left: all {split.read:,} were dropped ({reasons}).\n  {fix}")
    return split
