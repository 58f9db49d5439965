"""Gives examples the reference model's log-probabilities, for dpo and kto.

Cached rows are scored once, before step 1, and their scores are kept with the run. They are computed in the batches
that training will use, so that the policy's first scores equal them exactly. A stream's rows are scored as they come.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safe_numpy

from ftcli.data.dataset import Dataset, Order
from ftcli.data.example import Example
from ftcli.errors import RunError
from ftcli.observer import Observer
from ftcli.runs.folder import REFERENCE, RunFolder
from ftcli.runs.state import Identity
from ftcli.training.runner import ModelRunner

_SAVE_EVERY = 60  # seconds

# For dpo and kto, it returns an array for each example, with each sequence's summed log-probability. For grpo, it
# returns an array for each sequence, with each target's log-probability.
ReferenceLogProbs = Callable[[Sequence[Example]], list[NDArray[np.float32]]]


def summed_log_probs(runner: ModelRunner, examples: Sequence[Example]) -> list[NDArray[np.float32]]:
    """Returns, for each example, its sequences' summed log-probabilities. It raises if one is not finite."""
    values = list(runner.totals(examples).reshape(len(examples), -1))
    for example, log_probs in zip(examples, values, strict=True):
        if not np.isfinite(log_probs).all():
            cause = f"The reference's log-probability is not finite on {example.source}."
            raise RunError(f"{cause}\n  Use bf16 or fp32, or look at that record.")
    return values


@dataclass(frozen=True)
class WithReference(Dataset):
    """Gives a dataset's sequences the column `reference`. The run checkpoints the dataset inside, not this view."""

    dataset: Dataset
    log_probs: ReferenceLogProbs

    def examples(self, step: int) -> list[Example]:
        examples = self.dataset.examples(step)
        scored = []
        for example, values in zip(examples, self.log_probs(examples), strict=True):
            pairs = zip(example.sequences, values.tolist(), strict=True)
            sequences = tuple(sequence.having(reference=value) for sequence, value in pairs)
            scored.append(replace(example, sequences=sequences))
        return scored


class ScoreTable:
    """The `ReferenceLogProbs` of some cached rows, looked up by row number. A row that is not yet scored has NaN."""

    def __init__(self, rows: Sequence[Example], order: Order | None) -> None:
        """Starts with no scores. `order` says how training visits the rows, and is None for evaluation rows."""
        self.rows = rows
        self.order = order
        self.log_probs = np.full((len(rows), len(rows[0].sequences) if rows else 1), np.nan, np.float32)

    def __call__(self, examples: Sequence[Example]) -> list[NDArray[np.float32]]:
        return [self.log_probs[example.row] for example in examples]


@dataclass
class ReferenceCache:
    """Fills a run's ScoreTables, and keeps them in reference.safetensors."""

    identity: Identity
    observer: Observer
    eval_batches: Sequence[Sequence[int]] | None = None  # the rows that evaluation scores together; None for all
    tables: dict[str, ScoreTable] = field(default_factory=dict)  # by their names in the file
    for_teacher: list[Iterable[Example]] = field(default_factory=list)  # the rows that a stored teacher is to score

    def missing(self) -> Iterator[tuple[ScoreTable, list[int]]]:
        """Yields the rows that the run will visit and that have no score yet, a batch at a time."""
        for table in self.tables.values():
            wanted = np.isnan(table.log_probs[:, 0])
            left = int(wanted.sum())
            for batch in self._batches(table):
                if not left:
                    break
                rows = [row for row in batch if wanted[row]]
                if rows:
                    wanted[rows] = False
                    left -= len(set(rows))  # a weight can put a row in a batch twice
                    yield table, rows

    def _batches(self, table: ScoreTable) -> Iterable[Sequence[int]]:
        if table.order:
            return map(table.order.rows_of, range(1, self.identity.steps + 1))
        return self.eval_batches or [range(len(table.rows))]

    def fill(self, runner: ModelRunner, save: Callable[[], None] = lambda: None) -> None:
        """Scores the missing rows, and calls `save` every minute and at the end.

        `runner` must hold the reference's weights. The policy does, until a checkpoint is restored or a step is taken.
        """
        work = list(self.missing())
        done = 0
        saved_at = time.monotonic()
        total = sum(len(rows) for _, rows in work)
        if work:
            self.observer.note("Scoring the data with the reference model, once")
        for table, rows in work:
            table.log_probs[rows] = summed_log_probs(runner, [table.rows[row] for row in rows])
            done += len(rows)
            self.observer.progress("Reference", done, done / total)
            if time.monotonic() - saved_at > _SAVE_EVERY:
                save()
                saved_at = time.monotonic()
        self.observer.progress_done()
        if self.tables:
            save()

    def to_bytes(self) -> bytes:
        """Returns the contents of reference.safetensors."""
        tensors = {name: table.log_probs for name, table in self.tables.items()}
        return safe_numpy.save(tensors, {"made_from": self._made_from})

    def stored(self, run: RunFolder) -> dict[str, NDArray[np.float32]]:
        """Returns the scores in a run's folder; or none, if they are damaged or are from other tokens or weights."""
        manifest = run.manifest()
        if manifest.files.get(REFERENCE) is None:  # it has none, or one with no checksum to go by
            return {}
        fault = manifest.fault(lambda name: name == REFERENCE)
        if fault:
            self.observer.warn(f"{fault}, so the reference's scores are computed again")
            return {}
        with suppress(OSError, SafetensorError), safe_open(run.reference, "np") as file:
            if (file.metadata() or {}).get("made_from") == self._made_from:
                return {name: file.get_tensor(name) for name in self.tables}
        return {}

    def adopt(self, stored: dict[str, NDArray[np.float32]]) -> None:
        """Copies the scores that `stored` returned into the tables."""
        for name, values in stored.items():
            self.tables[name].log_probs[:] = values

    @property
    def _made_from(self) -> str:
        return json.dumps([self.identity.tokens, self.identity.fingerprints, self.identity.recipe.trainer.precision])
